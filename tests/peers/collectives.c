// Times Open MPI's barrier and all-reduce with the method of tests/benches/collectives.rs.
//
//   mpicc -O3 collectives.c -o collectives && mpirun -n 2 ./collectives ROUNDS BYTES CALLS [BYTES CALLS]...
//
// For each size it prints the seconds per call, as the median over the rounds. Size 0 selects
// the barrier. Each array is overwritten before each in-place sum.
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

static int compare_doubles(const void *a, const void *b) {
  double x = *(const double *)a, y = *(const double *)b;
  return (x > y) - (x < y);
}

static double time_barriers(int call_count) {
  MPI_Barrier(MPI_COMM_WORLD);
  double start = MPI_Wtime();
  for (int call = 0; call < call_count; call++) MPI_Barrier(MPI_COMM_WORLD);
  return MPI_Wtime() - start;
}

static double time_all_reduces(float *values, int count, int call_count) {
  double seconds = 0;
  for (int call = 0; call < call_count; call++) {
    for (int i = 0; i < count; i++) values[i] = 1.5f;
    MPI_Barrier(MPI_COMM_WORLD);
    double start = MPI_Wtime();
    MPI_Allreduce(MPI_IN_PLACE, values, count, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
    seconds += MPI_Wtime() - start;
    if (values[count - 1] != 3.0f) MPI_Abort(MPI_COMM_WORLD, 1);
  }
  return seconds;
}

int main(int argc, char **argv) {
  MPI_Init(&argc, &argv);
  int rank, round_count = argc > 1 ? atoi(argv[1]) : 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  if (round_count < 1) MPI_Abort(MPI_COMM_WORLD, 2);
  double times[round_count];
  for (int arg = 2; arg + 1 < argc; arg += 2) {
    int count = atoi(argv[arg]) / sizeof(float), call_count = atoi(argv[arg + 1]);
    float *values = calloc(count + 1, sizeof *values);
    if (!values) MPI_Abort(MPI_COMM_WORLD, 1);
    for (int round = 0; round < round_count; round++) {
      times[round] = (count ? time_all_reduces(values, count, call_count) : time_barriers(call_count)) / call_count;
    }
    qsort(times, round_count, sizeof *times, compare_doubles);
    if (rank == 0) printf("%g\n", times[round_count / 2]);
    free(values);
  }
  return MPI_Finalize();
}
