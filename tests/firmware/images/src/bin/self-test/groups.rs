//! Groups of two members: in shared memory under a spin lock, and over a link.

use core::cell::RefCell;

use embedded_io::{ErrorType, Read, ReadReady, Write, WriteReady};
use embersync_core::barrier::{Collective, LinkedGroup, Reduce, SharedGroup};
use embersync_core::link::{MIN_FRAME, Settings, Side, StreamLink};
use embersync_core::lock::Spin;
use embersync_core::memory::Arena;
use embersync_core::{Result, ensure};
use embersync_training::reject_wait;

type Queue = RefCell<heapless::Deque<u8, 64>>;

/// One end of an in-memory byte stream: its receive queue and its transmit queue.
struct MemoryStream<'a>(&'a Queue, &'a Queue);

impl ErrorType for MemoryStream<'_> {
    type Error = !;
}

impl ReadReady for MemoryStream<'_> {
    fn read_ready(&mut self) -> Result<bool, !> {
        Ok(!self.0.borrow().is_empty())
    }
}

impl WriteReady for MemoryStream<'_> {
    fn write_ready(&mut self) -> Result<bool, !> {
        Ok(!self.1.borrow().is_full())
    }
}

impl Read for MemoryStream<'_> {
    fn read(&mut self, bytes: &mut [u8]) -> Result<usize, !> {
        Ok(bytes.iter_mut().map_while(|byte| self.0.borrow_mut().pop_front().map(|next| *byte = next)).count())
    }
}

impl Write for MemoryStream<'_> {
    fn write(&mut self, bytes: &[u8]) -> Result<usize, !> {
        Ok(bytes.iter().take_while(|&&byte| self.1.borrow_mut().push_back(byte).is_ok()).count())
    }

    fn flush(&mut self) -> Result<(), !> {
        Ok(())
    }
}

/// With one processor core, the second member runs in the first member's wait function.
fn test_shared_group() -> Result<()> {
    let mut storage = Arena::<{ SharedGroup::<Spin>::bytes_needed(2) }>::EMPTY;
    let (group, mut wait_count) = (SharedGroup::<Spin>::new(&mut storage.memory(), "shared", 2)?, 0);
    for first_rank in [0, 1, 0] {
        group.run(first_rank, Collective::barrier(), |_| {
            wait_count += 1;
            group.run(1 - first_rank, Collective::barrier(), |_| reject_wait(&mut ()))
        })?;
    }
    group.leave(1);
    let Err(cause) = group.run(0, Collective::barrier(), |_| reject_wait(&mut ())) else { return reject_wait(&mut ()) };
    defmt::info!("barrier: {=u32} waits, then {}", wait_count, cause);
    Ok(())
}

fn test_linked_group() -> Result<()> {
    const SETTINGS: [Settings; 2] = [Settings::new(Side::Calling, 1), Settings::new(Side::Answering, 2)];
    const STORAGE_BYTES: usize = 2 * (SETTINGS[0].storage_bytes() + LinkedGroup::bytes_needed(2, MIN_FRAME));
    let (mut storage, forward_queue, reverse_queue) =
        (Arena::<STORAGE_BYTES>::EMPTY, Queue::default(), Queue::default());
    let memory = &mut storage.memory();
    let mut new_member = |rank: usize, stream| -> Result<_> {
        let group = LinkedGroup::new(memory, "linked", 2, rank, MIN_FRAME)?;
        let values: [f32; 200] = core::array::from_fn(|index| (index * (rank + 1)) as f32);
        Ok((group, [StreamLink::new(stream, SETTINGS[rank], memory)?], values, false))
    };
    let mut members = [
        new_member(0, MemoryStream(&reverse_queue, &forward_queue))?,
        new_member(1, MemoryStream(&forward_queue, &reverse_queue))?,
    ];
    while members.iter().any(|(.., is_done)| !is_done) {
        for (group, links, values, is_done) in &mut members {
            links[0].poll(platform::now())?;
            *is_done = *is_done || group.poll(links, &mut Collective::all_reduce(values, Reduce::Sum))?.is_ready();
        }
    }
    let is_sum = |values: &[f32]| values.iter().enumerate().all(|(index, &sum)| sum == (3 * index) as f32);
    ensure!(
        members.iter().all(|(_, _, values, _)| is_sum(values)),
        Mismatch,
        "an all-reduce returned an incorrect sum"
    );
    defmt::info!("all-reduce: both members have the sum");
    Ok(())
}

pub(crate) fn test_groups() -> Result<()> {
    test_shared_group()?;
    test_linked_group()
}
