//! The order in which each device runs its layers.
//!
//! All tasks of a pass have one total order, in which each task follows its dependencies, and every device runs its
//! tasks in that order. The earliest unfinished task can therefore always run, on every worker at once, so layers that
//! call collectives cannot deadlock.

use core::ops::Range;

use super::graph::{Graph, Role};
use super::{MAX_DEVICES, MAX_MICRO_BATCHES, MAX_NODES, Settings};
use crate::Result;
use crate::memory::{Buffer, Memory, bytes_for};

const _: () = assert!(MAX_NODES + MAX_MICRO_BATCHES + MAX_DEVICES <= u16::MAX as usize);

/// One micro-batch of one layer. The fields are in sort-key order.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Task {
    device: u16,
    is_backward: bool,
    /// The micro-batch's index plus the number of device changes on the path to this layer. A device that is on the
    /// path twice therefore starts later micro-batches before it waits for the first to return.
    pipeline_step: u16,
    position: u16,
    layer: u16,
}

pub(super) struct Schedule<'m>(Buffer<'m, Task>);

impl<'m> Schedule<'m> {
    pub(super) const fn bytes_for(settings: Settings, node_count: usize) -> usize {
        bytes_for::<Task>(2 * node_count * settings.micro_batches) + bytes_for::<u16>(node_count)
    }

    pub(super) fn new(memory: &mut Memory<'m>, graph: &Graph<'_>, micro_batches: usize) -> Result<Self> {
        let vertex_count = graph.vertices.len();
        let layer_count = graph.vertices.iter().filter(|vertex| vertex.role == Role::Layer).count();
        let mut tasks = memory.buffer(2 * layer_count * micro_batches)?;
        let mut hops = memory.filled(vertex_count, 0u16)?;
        for is_backward in [false, true] {
            for position in 0..vertex_count {
                let layer = graph.sorted[if is_backward { vertex_count - 1 - position } else { position }];
                let vertex = &graph.vertices[layer];
                if vertex.role != Role::Layer {
                    continue;
                }
                let count_hops_via =
                    |other: usize| hops[other] + u16::from(graph.vertices[other].device != vertex.device);
                let max_hops = if is_backward {
                    graph.iter_successors(layer).map(count_hops_via).max()
                } else {
                    graph.iter_predecessors(layer).map(count_hops_via).max()
                };
                hops[layer] = max_hops.unwrap_or(0);
                let device = vertex.device as u16;
                for pipeline_step in hops[layer]..hops[layer] + micro_batches as u16 {
                    tasks.push(Task {
                        device,
                        is_backward,
                        pipeline_step,
                        position: position as u16,
                        layer: layer as u16,
                    })?;
                }
            }
        }
        tasks.sort_unstable();
        Ok(Self(tasks))
    }

    /// The indexes of the tasks of `device`. The first half is forward, and the second backward.
    pub(super) fn get_device_tasks(&self, device: usize) -> Range<usize> {
        let find_first_task = |device| self.0.partition_point(|task| usize::from(task.device) < device);
        find_first_task(device)..find_first_task(device + 1)
    }

    pub(super) fn get_layer(&self, task: usize) -> usize {
        self.0[task].layer.into()
    }
}
