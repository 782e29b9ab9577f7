//! A scan visits each existing row once, even if rows are inserted meanwhile.

use std::collections::BTreeMap;

use embersync::{Job, Limits, Result, TableSpec};
use embersync_core::memory::{Heap, Memory};
use embersync_core::server::{Server, ServerConfig};
use embersync_core::table::Content;
use embersync_core::worker::{Call, Direct, ListCursor, Worker, WorkerConfig};

const ROW_COUNT: u64 = 3000;

#[test]
fn a_callback_that_assigns_new_ids_sees_each_existing_row_once() -> Result<()> {
    // An index partition has about 12 rows, so the first page size is below it and the second above.
    for (page_len, server_count) in [(5, 1), (100, 2)] {
        let job = Job::builder().servers(server_count).limits(Limits { ids: page_len, ..Limits::DEFAULT }).local()?;
        let table = job.table("items", TableSpec::hashed(1))?;
        table.assign(&Vec::from_iter(0..ROW_COUNT), &[1.0; ROW_COUNT as usize])?;
        let mut visit_counts = BTreeMap::new();
        table.scan(|ids, _| {
            for &id in ids {
                *visit_counts.entry(id).or_insert(0) += 1;
                if id < ROW_COUNT {
                    table.assign(&[1, 2, 3, 4].map(|factor| id + factor * ROW_COUNT), &[2.0; 4]).unwrap();
                }
            }
        })?;
        assert_eq!(visit_counts.range(..ROW_COUNT).count(), ROW_COUNT as usize, "rows were skipped");
        assert!(visit_counts.values().all(|&count| count == 1), "rows were repeated");
    }
    Ok(())
}

#[test]
fn a_listing_skips_no_row_when_the_index_grows_between_pages() -> Result<()> {
    let create_memory = || Memory::growable(Heap::new(1 << 24));
    let server = &mut Server::new(ServerConfig::new(Limits::DEFAULT), create_memory())?;
    let ports = &mut [Direct { server, peer: 0 }];
    let mut worker = Worker::new(WorkerConfig::new(Limits::DEFAULT), create_memory())?;
    let table = worker.declare("items", &TableSpec::hashed(1))?.wait(ports, |_| unreachable!())?;
    let (mut is_listed, mut cursor, mut row_count) = ([false; ROW_COUNT as usize], ListCursor::default(), 0);
    while !cursor.is_at_end() {
        if row_count < 16 * ROW_COUNT {
            let new_ids = Vec::from_iter(row_count..row_count + ROW_COUNT);
            let rows = [1.0; ROW_COUNT as usize];
            worker.assign(table, Content::Weights, &new_ids, &rows)?.wait(ports, |_| unreachable!())?;
            row_count += ROW_COUNT;
        }
        let mut page = [0; 7];
        let id_count = worker.list_ids(table, &mut cursor, &mut page)?.wait(ports, |_| unreachable!())?;
        page[..id_count].iter().filter(|&&id| id < ROW_COUNT).for_each(|&id| is_listed[id as usize] = true);
    }
    assert!(is_listed.iter().all(|&is_listed| is_listed));
    Ok(())
}
