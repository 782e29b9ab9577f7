//! Measurement helpers for benchmarks.

/// Returns the median of `samples`, or the upper median if their count is even. Panics if there are none.
pub fn compute_median(samples: impl IntoIterator<Item = f64>) -> f64 {
    let mut samples: Vec<_> = samples.into_iter().collect();
    samples.sort_by(f64::total_cmp);
    samples[samples.len() / 2]
}

/// Pins the calling thread to the core at `core_index` in its affinity mask, as `mpirun` pins its processes.
/// It has no effect outside Linux.
#[cfg_attr(not(target_os = "linux"), expect(unused_variables))]
pub fn bind_to_core(core_index: usize) {
    #[cfg(target_os = "linux")]
    {
        use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
        let (allowed_cores, mut mask) = (sched_getaffinity(None).unwrap(), CpuSet::new());
        let core = (0..CpuSet::MAX_CPU).filter(|&core| allowed_cores.is_set(core)).nth(core_index);
        mask.set(core.unwrap_or_else(|| panic!("core_index {core_index} is outside the affinity mask")));
        sched_setaffinity(None, &mask).unwrap();
    }
}

/// Reads the resident set size of this process from Linux's `/proc`.
pub fn read_resident_megabytes() -> f64 {
    read_status_megabytes("VmRSS:")
}

/// Reads the peak resident set size of this process from Linux's `/proc`.
pub fn read_peak_megabytes() -> f64 {
    read_status_megabytes("VmHWM:")
}

fn read_status_megabytes(field: &str) -> f64 {
    let status = std::fs::read_to_string("/proc/self/status").expect("/proc/self/status should be readable");
    let line = status.lines().find_map(|line| line.strip_prefix(field)).unwrap();
    line.trim_end_matches("kB").trim().parse::<f64>().unwrap() * 1024.0 / 1e6
}
