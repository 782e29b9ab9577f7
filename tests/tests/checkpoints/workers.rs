//! Saving and loading in jobs of several workers.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use embersync::{Adagrad, Adam, Checkpoint, Error, ErrorKind, Job, Mode, Result, Sgd, TableSpec, Timeouts};

use crate::{assert_error, declare_tables, pull_weight_bits, read_states, run_steps};

#[test]
fn workers_resume_with_each_ranks_data_and_tables() -> Result<()> {
    let directory = tempfile::tempdir().unwrap();
    let run_job = |servers, resumes: bool| {
        Job::builder().workers(3).servers(servers).run(|job| {
            // Only rank 0's path is used, and only rank 2 declares the third table.
            let path = if job.rank() == 0 { directory.path().to_owned() } else { directory.path().join("unused") };
            let mut tables = declare_tables(job, Adam::default())?.to_vec();
            if job.rank() == 2 {
                tables.push(job.table("rank 2 only", crate::create_spec(Sgd { momentum: 0.5 }))?);
            }
            assert_eq!(job.claim(&path)?.is_some(), resumes);
            if resumes {
                assert_eq!(job.load(&path)?, [vec![], vec![1], vec![2, 2]]);
            } else {
                run_steps(job, &tables, 0..50).and(job.save(&path, &vec![job.rank() as u8; job.rank()]))?;
            }
            run_steps(job, &tables, 50..100).and_then(|()| read_states(&tables))
        })
    };
    assert_eq!(run_job(3, false)?, run_job(2, true)?);
    assert!(!directory.path().join("unused").exists());
    Ok(())
}

#[test]
fn all_workers_get_the_error_of_rank_0_and_continue() -> Result<()> {
    let file = tempfile::NamedTempFile::new().unwrap();
    let digests = Job::builder().workers(2).run(|job| {
        let tables = declare_tables(job, Adam::default())?;
        assert_error(job.save(file.path().join("below"), &[]), ErrorKind::Io, "cannot create");
        assert_error(job.load(file.path().with_extension("none")), ErrorKind::Invalid, "holds no checkpoint");
        run_steps(job, &tables, 0..5)?;
        let (snapshot, digest) =
            (if job.rank() == 0 { job.snapshot(&tables[0])? } else { Vec::new() }, tables[0].digest()?);
        run_steps(job, &tables, 5..9).and(job.restore(&tables[0], &snapshot))?;
        Ok::<_, Error>((tables[0].digest()?, digest))
    })?;
    assert!(digests.iter().all(|(restored, saved)| restored == saved));
    Ok(())
}

#[test]
fn save_fails_immediately_if_another_worker_steps_instead() {
    let directory = tempfile::tempdir().unwrap();
    let outcome = Job::builder().workers(2).run(|job| {
        let tables = declare_tables(job, Sgd::default())?;
        if job.rank() == 0 {
            job.save(&directory, &[])
        } else {
            run_steps(job, &tables, 0..1).and(read_states(&tables)).map(drop)
        }
    });
    assert_error(outcome, ErrorKind::Mismatch, "worker 0");
}

/// Each commit adds 1 to a row on every server, and to all weights of new rows on every server.
#[test]
fn asynchronous_save_holds_consistent_rows_of_the_same_commits() -> Result<()> {
    const DIM: usize = 64;
    for mode in [Mode::Asynchronous, Mode::Stale(1000)] {
        let directory = tempfile::tempdir().unwrap();
        Job::builder().workers(3).servers(3).mode(mode).run(|job| {
            let table = job.table("t", TableSpec::hashed(DIM).optimizer(Sgd::default(), 1.0))?;
            let stateful = job.table("with state", TableSpec::hashed(DIM).optimizer(Adagrad::default(), 1.0))?;
            let (rank, mut commits) = (job.rank() as u64, 0u64);
            for round in 0..8 {
                for _ in 0..5 + 20 * ((rank + round) % 3) {
                    let ids =
                        Vec::from_iter((0..16).chain((0..16).map(|index| (rank + 1) << 32 | commits << 4 | index)));
                    [&table, &stateful].into_iter().try_for_each(|table| table.push(&ids, &[-3.0; 32 * DIM]))?;
                    job.step()?;
                    commits += 1;
                }
                job.save(&directory, &commits.to_le_bytes())?;
                let checkpoint = Checkpoint::open(&directory)?;
                let total: u64 =
                    checkpoint.ranks()?.into_iter().map(|bytes| u64::from_le_bytes(bytes.try_into().unwrap())).sum();
                let saved = &checkpoint.tables()[0];
                assert_eq!((saved.steps(), saved.len()), (total, 16 + 16 * total));
                let (expected, mut all_ids) = (|id: u64| [if id < 16 { total as f32 } else { 1.0 }; DIM], Vec::new());
                saved.scan(|ids, rows| {
                    assert!(ids.iter().zip(rows.chunks(DIM)).all(|(&id, row)| row == expected(id)));
                    all_ids.extend(ids);
                })?;
                // Adagrad's sums of squares count the same commits.
                let (reader, mut rows) = (Job::local()?, vec![0.0; all_ids.len() * 2 * DIM]);
                let loaded = reader.table("with state", stateful.spec()?)?;
                reader.table("t", table.spec()?).and_then(|_| reader.load(&directory))?;
                loaded.pull_with_state(&all_ids, &mut rows)?;
                assert!(all_ids.iter().zip(rows.chunks(2 * DIM)).all(|(&id, row)| row[DIM..] == expected(id)));
            }
            Ok::<_, Error>(())
        })?;
    }
    Ok(())
}

#[test]
fn asynchronous_rows_are_restored_when_servers_order_learning_rates_differently() -> Result<()> {
    let directory = tempfile::tempdir().unwrap();
    let expected = Job::builder().workers(3).servers(3).mode(Mode::Asynchronous).run(|job| {
        let tables = declare_tables(job, Adam::default())?;
        let first_step = 1000 * job.rank() as u64;
        run_steps(job, &tables, first_step..first_step + 200).and(job.save(&directory, &[]))?;
        Ok::<_, Error>((pull_weight_bits(&tables[0])?, read_states(&tables)?))
    })?;
    let job = Job::local()?;
    let tables = declare_tables(&job, Adam::default())?;
    job.load(&directory)?;
    assert_eq!((pull_weight_bits(&tables[0])?, read_states(&tables)?), expected[0]);
    Ok(())
}

#[test]
fn save_may_take_longer_than_the_wait_timeout() -> Result<()> {
    static IS_SLOW: AtomicBool = AtomicBool::new(false);
    let (directory, timeout) = (tempfile::tempdir().unwrap(), Duration::from_millis(700));
    let main_thread = std::thread::current().id();
    // Rank 0 runs the interrupt check between blocks, so this slows the save.
    let delay_rank_0 = move || {
        if IS_SLOW.load(Relaxed) && std::thread::current().id() == main_thread {
            std::thread::sleep(Duration::from_millis(60));
        }
        Ok(())
    };
    let builder = Job::builder().workers(2).servers(2).timeouts(Timeouts { fail: timeout, ..Timeouts::DEFAULT });
    let durations = builder.interrupt(delay_rank_0).run(|job| {
        let table = job.table("t", TableSpec::hashed(1 << 18))?;
        table.assign(&Vec::from_iter(0..16), &vec![1.0; 16 << 18])?;
        std::thread::sleep(Duration::from_millis(60));
        IS_SLOW.store(true, Relaxed);
        let start = Instant::now();
        job.save(&directory, &[]).map(|()| start.elapsed())
    })?;
    assert!(durations[1] > timeout);
    Ok(())
}
