//! Serving a memory-mapped checkpoint of a hashed Adam table with rows of 64 weights.
//!
//! `cargo bench --bench serving -- [MEGABYTES]` trains and saves a table of that size, 2,000 by default, under `TMPDIR`.
//! It measures the time to open it, compares warm lookups with the live table's, and then runs itself with
//! `lookup DIRECTORY ROW_COUNT` under a limit of 256 MB of data memory. That command also runs alone, such as in a
//! control group.

use std::hint::black_box;
use std::path::Path;
use std::process::Command;
use std::time::Instant;

use embersync::{Adam, Checkpoint, Init, Job, Result, Table, TableSpec};
use embersync_tests::random::Random;
use embersync_tests::timing::compute_median;
use embersync_tests::to_bits;

const DIM: usize = 64;
const RECORD_BYTES: u64 = 16 + 12 * DIM as u64;
const BATCH_LEN: usize = 16_384;
const BATCH_COUNT: usize = 64;
const ROUND_COUNT: usize = 5;
const MEMORY_LIMIT_KILOBYTES: usize = 256 << 10;

fn compute_id(row_index: u64) -> u64 {
    Random(row_index).next_u64()
}

/// Trains on `row_indices` in batches.
fn train_rows(job: &Job, table: &Table, row_indices: impl Iterator<Item = u64>) -> Result<()> {
    let (ids, gradients) = (Vec::from_iter(row_indices.map(compute_id)), Random(1).sample_floats(BATCH_LEN * DIM, 1.0));
    ids.chunks(BATCH_LEN).try_for_each(|ids| table.push(ids, &gradients[..ids.len() * DIM]).and_then(|()| job.step()))
}

/// Returns the nanoseconds per id that `pull` takes for `ids`, in calls of `batch_len` ids.
fn measure_pulls(ids: &[u64], batch_len: usize, pull: impl Fn(&[u64], &mut [f32]) -> Result<()>) -> Result<f64> {
    let mut rows = vec![1.0; batch_len * DIM];
    let start = Instant::now();
    ids.chunks_exact(batch_len).try_for_each(|ids| pull(ids, black_box(&mut rows)))?;
    Ok(start.elapsed().as_secs_f64() * 1e9 / ids.len() as f64)
}

/// Prints the time to open the checkpoint in `directory`, and the times of warm lookups in it and in the live `table`.
fn compare_lookups(directory: &Path, table: &Table, workloads: &[(&str, Vec<u64>)]) -> Result<()> {
    let measure_open = |_| {
        let start = Instant::now();
        Checkpoint::open(directory)?.table("items").map(|_frozen| start.elapsed().as_secs_f64() * 1e3)
    };
    println!("  open: {:.2} ms", compute_median((0..ROUND_COUNT).map(measure_open).collect::<Result<Vec<_>>>()?));
    let frozen = Checkpoint::open(directory)?.table("items")?;
    for (name, ids) in workloads {
        let [mut actual, mut expected] = [(); 2].map(|()| vec![0.0; BATCH_LEN * DIM]);
        frozen.pull(&ids[..BATCH_LEN], &mut actual).and(table.pull(&ids[..BATCH_LEN], &mut expected))?;
        assert!(to_bits(&actual) == to_bits(&expected), "the checkpoint differs from the live table");
        let first_time = measure_pulls(ids, BATCH_LEN, |ids, rows| frozen.pull(ids, rows))?;
        println!("  {name}, first pass, which maps and verifies blocks: {first_time:.0} ns per id");
        for batch_len in [64, BATCH_LEN] {
            let (mut live_times, mut mapped_times) = (Vec::new(), Vec::new());
            for _ in 0..ROUND_COUNT {
                live_times.push(measure_pulls(ids, batch_len, |ids, rows| table.pull(ids, rows))?);
                mapped_times.push(measure_pulls(ids, batch_len, |ids, rows| frozen.pull(ids, rows))?);
            }
            let [live_time, mapped_time] = [live_times, mapped_times].map(compute_median);
            let ratio = mapped_time / live_time;
            println!(
                "  {name}, {batch_len} ids: live {live_time:.0}, mapped {mapped_time:.0} ns per id, ratio {ratio:.2}"
            );
        }
    }
    Ok(())
}

/// Looks up each of the `row_count` rows of the checkpoint in `directory`.
fn look_up_all_rows(directory: &str, row_count: u64) -> Result<()> {
    let (frozen, mut rows, start) =
        (Checkpoint::open(directory)?.table("items")?, vec![0.0; BATCH_LEN * DIM], Instant::now());
    for first_index in (0..row_count).step_by(BATCH_LEN) {
        let ids = Vec::from_iter((first_index..row_count.min(first_index + BATCH_LEN as u64)).map(compute_id));
        let rows = &mut rows[..ids.len() * DIM];
        frozen.pull_or_zero(&ids, rows)?;
        assert!(rows.chunks(DIM).all(|row| row != [0.0; DIM]), "a row is missing");
    }
    println!("  looked up all {row_count} rows in {:.1} s", start.elapsed().as_secs_f64());
    Ok(())
}

fn main() -> Result<()> {
    let arguments = Vec::from_iter(std::env::args().skip(1).filter(|argument| argument != "--bench"));
    let parse_number = |text: &String| text.parse::<u64>().expect("the argument should be a number");
    if let [_, directory, row_count] = &arguments[..] {
        return look_up_all_rows(directory, parse_number(row_count));
    }
    let row_count = arguments.first().map_or(2000, parse_number) * 1_000_000 / RECORD_BYTES;
    let (directory, job, mut random) = (tempfile::tempdir()?, Job::builder().threads(1).local()?, Random(2));
    let spec = TableSpec::hashed(DIM).init(Init::Normal { mean: 0.0, std: 0.01 }).optimizer(Adam::default(), 1e-3);
    let (table, id_count) =
        (job.table("items", spec)?, (BATCH_COUNT * BATCH_LEN).min((row_count as usize).next_multiple_of(BATCH_LEN)));
    let workloads = [
        ("uniform", Vec::from_iter((0..id_count).map(|_| compute_id(random.next_below(row_count))))),
        ("Zipf", Vec::from_iter(random.sample_zipf_ids(id_count, row_count).into_iter().map(compute_id))),
    ];

    train_rows(&job, &table, 0..row_count).and_then(|()| job.save(&directory, &[]))?;
    println!("{row_count} rows, after a full save");
    compare_lookups(directory.path(), &table, &workloads)?;
    for _ in 0..4 {
        train_rows(&job, &table, (0..row_count / 100).map(|_| random.next_below(row_count)))?;
        job.save(&directory, &[])?;
    }
    println!("after four incremental saves of 1% of the rows");
    compare_lookups(directory.path(), &table, &workloads)?;
    job.finish()?;

    println!("with {} MB of data memory", MEMORY_LIMIT_KILOBYTES >> 10);
    let script = format!("ulimit -d {MEMORY_LIMIT_KILOBYTES} && exec \"$0\" lookup \"$1\" {row_count}");
    let status =
        Command::new("sh").args(["-c", &script]).arg(std::env::current_exe()?).arg(directory.path()).status()?;
    assert!(status.success(), "the lookups failed: {status}");
    Ok(())
}
