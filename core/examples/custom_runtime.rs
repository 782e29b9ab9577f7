//! Core in a custom runtime: one thread, no allocator in core, a user-defined link and a user-defined optimizer.
//!
//! `cargo run -p embersync-core --example custom_runtime`

use std::cell::RefCell;
use std::collections::VecDeque;

use embersync_core::Result;
use embersync_core::link::{Link, MIN_FRAME, check_frame_len};
use embersync_core::memory::Arena;
use embersync_core::optim::{CustomOptimizer, Optimizer};
use embersync_core::server::{Limits, Server, ServerConfig};
use embersync_core::table::TableSpec;
use embersync_core::wire::{LinkPort, serve};
use embersync_core::worker::{Call, Pull, Worker, WorkerConfig};

/// A frame and its length. It consists of `u64` words because a link's buffers must be 8-byte aligned.
type Frame = ([u64; MIN_FRAME / 8], usize);
type Queue = RefCell<VecDeque<Frame>>;

/// One end of a link over two queues, such as those between the tasks of an RTOS.
struct QueueLink<'a> {
    receive_queue: &'a Queue,
    send_queue: &'a Queue,
    peeked_frame: Option<Frame>,
    reserved_frame: Frame,
}

impl<'a> QueueLink<'a> {
    const MAX_QUEUED_FRAMES: usize = 2;

    fn new(receive_queue: &'a Queue, send_queue: &'a Queue) -> Self {
        Self { receive_queue, send_queue, peeked_frame: None, reserved_frame: Frame::default() }
    }
}

impl Link for QueueLink<'_> {
    fn max_frame(&self) -> usize {
        MIN_FRAME
    }

    fn reserve(&mut self, len: usize) -> Result<Option<&mut [u8]>> {
        check_frame_len(len, MIN_FRAME)?;
        let has_capacity = self.send_queue.borrow().len() < Self::MAX_QUEUED_FRAMES;
        Ok(has_capacity.then(|| &mut bytemuck::cast_slice_mut(&mut self.reserved_frame.0)[..len]))
    }

    fn commit(&mut self, len: usize) {
        self.send_queue.borrow_mut().push_back((self.reserved_frame.0, len));
    }

    fn flush(&mut self) -> Result<bool> {
        Ok(true)
    }

    fn peek(&mut self) -> Result<Option<&[u8]>> {
        self.peeked_frame = self.peeked_frame.or_else(|| self.receive_queue.borrow_mut().pop_front());
        Ok(self.peeked_frame.as_ref().map(|(words, len)| &bytemuck::cast_slice(words)[..*len]))
    }

    fn release(&mut self) {
        self.peeked_frame = None;
    }
}

/// Moves each weight by the learning rate, against the sign of its gradient.
struct SignSgd;

impl SignSgd {
    const CODE: u32 = 1;
}

impl CustomOptimizer for SignSgd {
    fn code(&self) -> u32 {
        Self::CODE
    }

    fn state_len(&self, _dim: usize) -> usize {
        0
    }

    fn update(&self, _step: u64, lr: f32, weights: &mut [f32], _state: &mut [f32], gradient: &[f32]) {
        for (weight, gradient) in weights.iter_mut().zip(gradient).filter(|(_, gradient)| **gradient != 0.0) {
            *weight -= lr.copysign(*gradient);
        }
    }
}

const LIMITS: Limits = Limits { tables: 1, ids: 8, rows: 100, quota: 1024, readers: 0 };
const SERVER: ServerConfig<'_> = ServerConfig { custom_optimizers: &[&SignSgd], ..ServerConfig::new(LIMITS) };
const WORKER: WorkerConfig = WorkerConfig::new(LIMITS);
const TABLE: TableSpec = TableSpec::hashed(2).with_optimizer(Optimizer::Custom(SignSgd::CODE), 0.125);

fn main() -> Result<()> {
    let mut server_arena = Arena::<{ SERVER.storage_bytes(&[TABLE]) }>::EMPTY;
    let mut worker_arena = Arena::<{ WORKER.storage_bytes(&[TABLE]) }>::EMPTY;
    let mut server = Server::new(SERVER, server_arena.memory())?;
    let mut worker = Worker::new(WORKER, worker_arena.memory())?;

    let (requests, replies) = (Queue::default(), Queue::default());
    let ports = &mut [LinkPort(QueueLink::new(&replies, &requests))];
    let mut server_link = QueueLink::new(&requests, &replies);
    // This runtime schedules by running the server whenever the worker waits.
    let mut idle = |_: &mut _| serve(&mut server, 0, &mut server_link).map(drop);

    let table = worker.declare("points", &TABLE)?.wait(ports, &mut idle)?;
    let (ids, targets, mut rows) = ([7, 1 << 40], [1.0, -2.0, 0.5, 0.25], [0.0; 4]);
    for _ in 0..20 {
        worker.pull(&mut [Pull::new(table, &ids, &mut rows)])?.wait(ports, &mut idle)?;
        let gradients: [f32; 4] = std::array::from_fn(|index| rows[index] - targets[index]);
        worker.push(table, &ids, None, &gradients, ports)?;
        worker.step()?.wait(ports, &mut idle)?;
    }
    worker.finish()?.wait(ports, &mut idle)?;

    println!("final weights: {rows:?}");
    assert_eq!(rows, targets);
    Ok(())
}

#[test]
fn the_weights_converge_to_the_targets() -> Result<()> {
    main()
}
