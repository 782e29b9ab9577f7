//! Compares saving and loading a 2 GB table with a raw write plus `fsync`, and an uncached read, of the same size. Then
//! compares incremental saves, with 1% of the rows changed before each, with the full ones.
//!
//! `cargo bench -p embersync-tests --bench checkpoint -- [DIM [ROUNDS [INCREMENTAL_SAVES [MEGABYTES]]]]`, on Linux. The
//! files are written to `TMPDIR`.

#[cfg(not(target_os = "linux"))]
fn main() {
    eprintln!("this benchmark requires Linux, to evict the page cache and to read its peak memory");
}

#[cfg(target_os = "linux")]
fn main() -> Result<(), Box<dyn std::error::Error>> {
    linux::main()
}

#[cfg(target_os = "linux")]
mod linux {
    use std::collections::HashMap;
    use std::error::Error;
    use std::fs::{self, File};
    use std::io::{Read, Write};
    use std::os::unix::fs::MetadataExt;
    use std::path::Path;
    use std::time::Instant;

    use embersync::{Adam, Checkpoint, Init, Job, Table, TableSpec};
    use embersync_tests::random::Random;
    use embersync_tests::timing::{compute_median, read_peak_megabytes, read_resident_megabytes};
    use rustix::fs::{Advice, fadvise};

    type Result<T> = std::result::Result<T, Box<dyn Error>>;
    type PullRows<'a> = dyn Fn(&[u64], &mut [f32]) -> embersync::Result<()> + 'a;

    const BUFFER_BYTES: usize = 1 << 20;
    const BATCH_SIZE: usize = 4096;

    fn measure_seconds(operation: impl FnOnce() -> Result<()>) -> Result<f64> {
        let start = Instant::now();
        operation().map(|()| start.elapsed().as_secs_f64())
    }

    /// Returns the seconds that `operation` takes, and its peak memory in megabytes: relative to the memory afterwards
    /// if `retains_memory` is set, otherwise to the memory before.
    fn measure_time_and_memory(operation: impl FnOnce() -> Result<()>, retains_memory: bool) -> Result<(f64, f64)> {
        fs::write("/proc/self/clear_refs", "5")?;
        let before = read_resident_megabytes();
        let seconds = measure_seconds(operation)?;
        Ok((seconds, read_peak_megabytes() - if retains_memory { read_resident_megabytes() } else { before }))
    }

    fn evict_page_cache(directory: &Path) -> Result<()> {
        fs::read_dir(directory)?
            .try_for_each(|entry| Ok(fadvise(File::open(entry?.path())?, 0, None, Advice::DontNeed)?))
    }

    fn train_ids(job: &Job, table: &Table, ids: &[u64], gradients: &[f32]) -> embersync::Result<()> {
        let dim = gradients.len() / BATCH_SIZE;
        ids.chunks(BATCH_SIZE)
            .try_for_each(|ids| table.push(ids, &gradients[..ids.len() * dim]).and_then(|()| job.step()))
    }

    /// Returns the size of each file of the checkpoints in `directory`, by inode number and name.
    fn list_file_sizes(directory: &Path) -> Result<HashMap<(u64, std::ffi::OsString), u64>> {
        let mut file_sizes = HashMap::new();
        for path in Checkpoint::list(directory)? {
            for entry in fs::read_dir(path)? {
                let entry = entry?;
                file_sizes.insert((entry.metadata()?.ino(), entry.file_name()), entry.metadata()?.len());
            }
        }
        Ok(file_sizes)
    }

    /// Returns the seconds of an uncached load of the newest checkpoint in `directory`, which must hold `table`.
    fn measure_load(directory: &Path, table: &Table) -> Result<f64> {
        evict_page_cache(Checkpoint::open(directory)?.path())?;
        let job = Job::local()?;
        let loaded = job.table(table.name(), table.spec()?)?;
        let seconds = measure_seconds(|| Ok(job.load(directory).map(drop)?))?;
        assert_eq!(loaded.digest()?, table.digest()?);
        Ok(seconds)
    }

    /// Prints how long warm lookups of random `ids` take in the newest checkpoint in `directory`, and in `table`.
    fn compare_lookups(directory: &Path, table: &Table, ids: &[u64], label: &str) -> Result<()> {
        let (frozen, mut random) = (Checkpoint::open(directory)?.table(table.name())?, Random(3));
        let lookup_ids = Vec::from_iter(ids.iter().map(|_| ids[random.next_below(ids.len() as u64) as usize]));
        let mut rows = vec![0.0; BATCH_SIZE * frozen.dim()];
        let mut measure_nanoseconds = |pull: &PullRows<'_>| {
            let mut pull_all =
                || lookup_ids.chunks(BATCH_SIZE).try_for_each(|ids| pull(ids, &mut rows[..ids.len() * frozen.dim()]));
            pull_all()?;
            measure_seconds(|| Ok(pull_all()?)).map(|seconds| seconds * 1e9 / ids.len() as f64)
        };
        let frozen_nanoseconds = measure_nanoseconds(&|ids, rows| frozen.pull(ids, rows))?;
        let live_nanoseconds = measure_nanoseconds(&|ids, rows| table.pull(ids, rows))?;
        println!(
            "warm lookup {label}: {frozen_nanoseconds:.0} ns for each id, and {live_nanoseconds:.0} ns in the live table"
        );
        Ok(())
    }

    /// Runs `save_count` saves of `table`, whose rows are `ids`, and compares them with the times of a full checkpoint.
    fn measure_incremental_saves(
        (job, table): (&Job, &Table),
        (ids, gradients): (&[u64], &[f32]),
        save_count: usize,
        (full_save_seconds, full_load_seconds): (f64, f64),
    ) -> Result<()> {
        let (directory, mut random) = (tempfile::tempdir()?, Random(2));
        job.save(&directory, &[])?;
        compare_lookups(directory.path(), table, ids, "in a full save")?;
        let mut file_sizes = list_file_sizes(directory.path())?;
        let full_bytes = file_sizes.values().sum::<u64>() as f64;
        let (mut save_seconds, mut written_shares, mut max_disk_use) = (Vec::new(), Vec::new(), 0f64);
        // The load is also measured once where the chain is close to its compaction.
        let (stale_save_count, mut stale_load_seconds) = (save_count.min(48), 0.0);
        for save_number in 1..=save_count {
            // One of each hundred ids, so that exactly 1% change.
            let select_id = |ids: &[u64]| ids[random.next_below(ids.len() as u64) as usize];
            train_ids(job, table, &Vec::from_iter(ids.chunks(100).map(select_id)), gradients)?;
            save_seconds.push(measure_seconds(|| Ok(job.save(&directory, &[])?))?);
            let old_file_sizes = std::mem::replace(&mut file_sizes, list_file_sizes(directory.path())?);
            let new_files = file_sizes.iter().filter(|(file, _)| !old_file_sizes.contains_key(file));
            written_shares.push(new_files.map(|(_, size)| size).sum::<u64>() as f64 / full_bytes);
            max_disk_use = max_disk_use.max(file_sizes.values().sum::<u64>() as f64 / full_bytes);
            if [6, stale_save_count].contains(&save_number) {
                compare_lookups(directory.path(), table, ids, &format!("after save {save_number}"))?;
            }
            if save_number == stale_save_count {
                stale_load_seconds = measure_load(directory.path(), table)?;
            }
        }
        let compute_mean = |values: &[f64]| values.iter().sum::<f64>() / values.len() as f64;
        let (mean_seconds, mean_share) = (compute_mean(&save_seconds), compute_mean(&written_shares));
        let small_count = written_shares.iter().filter(|&&share| share <= 0.03).count();
        let (median_seconds, median_share) = (compute_median(save_seconds), compute_median(written_shares));
        println!(
            "{save_count} saves with 1% of the rows changed, of which {small_count} wrote at most 3% of the bytes"
        );
        for (statistic, seconds, share) in
            [("median", median_seconds, median_share), ("mean", mean_seconds, mean_share)]
        {
            let (speedup, percent) = (full_save_seconds / seconds, 100.0 * share);
            println!(
                "  {statistic}: {seconds:.3} s, {speedup:.1} times as fast as a full save, {percent:.2}% of its bytes"
            );
        }
        println!("  disk use: at most {max_disk_use:.2} times a full save's, counting each inode once");
        for (number, seconds) in
            [(stale_save_count, stale_load_seconds), (save_count, measure_load(directory.path(), table)?)]
        {
            println!(
                "  load after save {number}: {seconds:.2} s, {:.2} times a full save's",
                seconds / full_load_seconds
            );
        }
        Ok(())
    }

    pub(super) fn main() -> Result<()> {
        let numbers = Vec::from_iter(std::env::args().filter_map(|argument| argument.parse::<usize>().ok()));
        let get_argument = |index: usize, default| numbers.get(index).copied().unwrap_or(default);
        let (dim, round_count, save_count) = (get_argument(0, 64), get_argument(1, 5), get_argument(2, 1000));
        let table_bytes = get_argument(3, 2000) * 1_000_000;
        let spec = TableSpec::hashed(dim).init(Init::Normal { mean: 0.0, std: 0.01 }).optimizer(Adam::default(), 1e-3);
        let (job, mut random, row_count) = (Job::local()?, Random(1), table_bytes / (16 + 12 * dim));
        let (table, gradients) = (job.table("items", spec)?, random.sample_floats(BATCH_SIZE * dim, 1.0));
        let ids = Vec::from_iter((0..row_count).map(|_| random.next_u64()));
        train_ids(&job, &table, &ids, &gradients)?;
        let (digest, mut buffer) =
            (table.digest()?, Vec::from_iter((0..BUFFER_BYTES).map(|_| random.next_u64() as u8)));

        let mut results: [Vec<f64>; 7] = Default::default();
        for _ in 0..round_count {
            let (raw_directory, checkpoint_directory) = (tempfile::tempdir()?, tempfile::tempdir()?);
            let write_seconds = measure_seconds(|| {
                let mut file = File::create(raw_directory.path().join("bytes"))?;
                (0..table_bytes)
                    .step_by(BUFFER_BYTES)
                    .try_for_each(|offset| file.write_all(&buffer[..BUFFER_BYTES.min(table_bytes - offset)]))?;
                Ok(file.sync_all()?)
            })?;
            evict_page_cache(raw_directory.path())?;
            let (save_seconds, save_memory) =
                measure_time_and_memory(|| Ok(job.save(&checkpoint_directory, &[])?), false)?;
            evict_page_cache(Checkpoint::open(&checkpoint_directory)?.path())?;
            let read_seconds = measure_seconds(|| {
                let mut file = File::open(raw_directory.path().join("bytes"))?;
                while file.read(&mut buffer)? > 0 {}
                Ok(())
            })?;
            evict_page_cache(raw_directory.path())?;
            let mut contents = Vec::new();
            let buffered_read_seconds =
                measure_seconds(|| Ok(fs::read(raw_directory.path().join("bytes")).map(|bytes| contents = bytes)?))?;
            evict_page_cache(raw_directory.path())?;
            drop(contents);
            let restarted = Job::local()?;
            let loaded = restarted.table("items", spec)?;
            let (load_seconds, load_memory) =
                measure_time_and_memory(|| Ok(restarted.load(&checkpoint_directory).map(drop)?), true)?;
            assert_eq!(loaded.digest()?, digest);
            println!(
                "write {write_seconds:.2} s, save {save_seconds:.2} s; read {read_seconds:.2} s, \
                 read and keep {buffered_read_seconds:.2} s, load {load_seconds:.2} s"
            );
            let round = [
                write_seconds,
                save_seconds,
                read_seconds,
                load_seconds,
                save_memory,
                load_memory,
                buffered_read_seconds,
            ];
            results.iter_mut().zip(round).for_each(|(samples, value)| samples.push(value));
        }
        let [save_memory, load_memory] = [4, 5].map(|index| results[index].iter().copied().fold(0.0, f64::max));
        let [write_seconds, save_seconds, read_seconds, load_seconds, .., buffered_read_seconds] =
            results.map(compute_median);
        println!("{row_count} rows of {dim} under Adam, {} MB; medians of {round_count}", table_bytes / 1_000_000);
        println!(
            "save {save_seconds:.2} s, {:.0}% of the speed of a write ({write_seconds:.2} s), \
             {save_memory:.0} MB extra",
            100.0 * write_seconds / save_seconds
        );
        println!(
            "load {load_seconds:.2} s, {:.0}% of the speed of a read ({read_seconds:.2} s), {load_memory:.0} MB extra",
            100.0 * read_seconds / load_seconds
        );
        println!(
            "  and {:.0}% of the speed of a read that keeps the bytes in memory ({buffered_read_seconds:.2} s)",
            100.0 * buffered_read_seconds / load_seconds
        );
        measure_incremental_saves((&job, &table), (&ids, &gradients), save_count, (save_seconds, load_seconds))
    }
}
