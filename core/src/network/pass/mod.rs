//! A pass over the graph, and the rules for access to its tensors.
//!
//! Every vertex has a count of its completed tasks: one per micro-batch forward, then one per micro-batch backward.
//! Only a layer's device increments its count, with `Release`, and its dependents load it with `Acquire`, so no
//! compare-and-swap is needed. These rules make access exclusive:
//!
//! 1. While every device has finished the latest pass, the host owns every tensor.
//! 2. A layer writes a micro-batch of its values before it counts that forward task, and never again
//!    in the pass. Its readers wait for the count.
//! 3. Each edge has its own gradient. The edge's layer writes it before it counts the backward task. From then on the
//!    edge's source vertex owns it, and sums the gradients of its edges.
//! 4. Inputs and parameters are read-only until all their readers have completed all their tasks. From then on the host
//!    owns them and the gradients of their edges.

mod cells;
mod device;
mod host;

use core::ops::{Deref, Range};
use core::sync::atomic::Ordering::{Acquire, Relaxed};
use core::sync::atomic::{AtomicBool, AtomicUsize};

use cells::{SyncUnsafeCell, Tensor};
pub use device::{Device, WakeTarget};
pub use host::{Host, Update};

use super::graph::{Graph, Role};
use super::schedule::Schedule;
use super::{Layer, Node, Phase, Settings};
use crate::debug::impl_debug;
use crate::memory::{self, ALIGN, Buffer, Memory};
use crate::{Error, Result};

/// The kind of a pass.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pass {
    /// Computes every layer's output.
    Forward(Phase),
    /// Computes the gradients of the directly preceding forward pass in training.
    Backward,
    /// A forward and a backward pass, with no synchronization between them.
    ForwardBackward,
}

impl Pass {
    const ALL: [Self; 4] =
        [Self::Forward(Phase::Training), Self::Forward(Phase::Evaluation), Self::Backward, Self::ForwardBackward];

    /// Returns this pass's part of `tasks`, whose first half is forward and whose second half is backward.
    fn select_tasks(self, tasks: Range<usize>) -> Range<usize> {
        let middle = tasks.start.midpoint(tasks.end);
        match self {
            Self::Forward(_) => tasks.start..middle,
            Self::Backward => middle..tasks.end,
            Self::ForwardBackward => tasks,
        }
    }
}

/// An upper bound on the caller-provided bytes for a [`Network`] of `L` with `settings` and `node_count` nodes, whose
/// layers name `edge_count` inputs and parameters in total, and whose largest node has `max_values` values at
/// `max_rows`.
pub const fn bytes_for<L>(settings: Settings, node_count: usize, edge_count: usize, max_values: usize) -> usize {
    ALIGN
        + Graph::bytes_for(node_count, edge_count)
        + Schedule::bytes_for(settings, node_count)
        + memory::bytes_for::<VertexState<L>>(node_count)
        + memory::bytes_for::<Tensor>(edge_count)
        + memory::bytes_for::<DeviceStatus>(settings.devices)
        + memory::bytes_for::<f32>(max_values) * (2 * node_count + edge_count)
}

/// A validated graph of layers, with the storage for its values and gradients.
pub struct Network<'m, L> {
    settings: Settings,
    graph: Graph<'m>,
    schedule: Schedule<'m>,
    /// These three have one element per vertex, edge and device, respectively.
    states: Buffer<'m, VertexState<'m, L>>,
    gradients: Buffer<'m, Tensor<'m>>,
    device_statuses: Buffer<'m, DeviceStatus>,
    /// The sequence number of the latest pass. Its release store publishes the host's writes.
    pass_number: AtomicUsize,
    /// The kind of that pass, as an index into [`Pass::ALL`].
    pass: AtomicUsize,
    row_count: AtomicUsize,
    is_cancelled: AtomicBool,
}

impl_debug!([L] Network<'_, L> { settings });

struct VertexState<'m, L> {
    layer: Option<SyncUnsafeCell<L>>,
    values: Tensor<'m>,
    /// The output gradient of a layer that no other layer reads.
    output_gradient: Tensor<'m>,
    /// A layer's count of completed tasks. For other vertices, 1 once the host has updated them.
    count_completed_tasks: AtomicUsize,
}

/// The status that a device publishes to the host.
struct DeviceStatus {
    /// The sequence number of the last pass that it has finished.
    finished_pass: AtomicUsize,
    /// The layer that it is running, or `usize::MAX`.
    running_layer: AtomicUsize,
    /// Once this is set, the host owns `error`.
    has_failed: AtomicBool,
    error: SyncUnsafeCell<Option<Error>>,
}

impl<'m, L: Layer> Network<'m, L> {
    /// Creates a network of `nodes`, an array or a vector, in `memory`.
    ///
    /// # Errors
    /// `Invalid` for `settings` out of range, a cycle, or an unknown name or device, and `Full` if a limit or `memory`
    /// is exceeded. These errors and those of [`Layer::width`] name the layer at fault.
    pub fn new<'a, N>(memory: &mut Memory<'m>, settings: Settings, nodes: N) -> Result<Self>
    where
        N: AsRef<[Node<'a, L>]> + IntoIterator<Item = Node<'a, L>>,
    {
        settings.check()?;
        let graph = Graph::new(memory, nodes.as_ref(), settings.devices)?;
        let mut states = memory.buffer(graph.vertices.len())?;
        for (node, vertex) in nodes.into_iter().zip(graph.vertices.iter()) {
            let len = vertex.len(settings.max_rows);
            let values = Tensor::new(memory, len)?;
            let output_gradient = Tensor::new(memory, if vertex.is_output() { len } else { 0 })?;
            states.push(VertexState {
                layer: node.layer.map(SyncUnsafeCell::new),
                values,
                output_gradient,
                count_completed_tasks: 0.into(),
            })?;
        }
        let mut gradients = memory.buffer(graph.edges.len())?;
        for edge in graph.edges.iter() {
            let len = graph.vertices[edge.from].len(settings.max_rows);
            gradients.push(Tensor::new(memory, if edge.has_gradient { len } else { 0 })?)?;
        }
        let mut device_statuses = memory.buffer(settings.devices)?;
        for _ in 0..settings.devices {
            let error = SyncUnsafeCell::new(None);
            device_statuses.push(DeviceStatus {
                finished_pass: 0.into(),
                running_layer: usize::MAX.into(),
                has_failed: false.into(),
                error,
            })?;
        }
        let schedule = Schedule::new(memory, &graph, settings.micro_batches)?;
        let (pass_number, pass, row_count, is_cancelled) = Default::default();
        let network = Self {
            settings,
            graph,
            schedule,
            states,
            gradients,
            device_statuses,
            pass_number,
            pass,
            row_count,
            is_cancelled,
        };
        // SAFETY: no tensor has been borrowed yet.
        unsafe { network.grow(0) }?;
        Ok(network)
    }

    /// Returns the host, and the devices in index order. A pass that an earlier host left unfinished is discarded.
    pub fn split(&mut self) -> (Host<'_, 'm, L>, impl Iterator<Item = Device<'_, 'm, L>>) {
        Handle::Borrowed(self).split()
    }

    /// Like [`split`](Self::split), with shared ownership, for threads that cannot borrow.
    #[cfg(feature = "alloc")]
    pub fn into_split(self) -> (Host<'m, 'm, L>, impl Iterator<Item = Device<'m, 'm, L>>)
    where
        L: 'm,
    {
        Handle::Owned(self.into()).split()
    }

    /// Grows the tensors for a pass of `row_count` rows.
    ///
    /// # Safety
    /// No tensor is borrowed.
    unsafe fn grow(&self, row_count: usize) -> Result<()> {
        for (index, (vertex, state)) in self.graph.vertices.iter().zip(self.states.iter()).enumerate() {
            let gradients = self.graph.iter_gradient_edges(index).map(|edge| (&self.gradients[edge], 0.0));
            for (tensor, fill) in gradients.chain([(&state.values, 0.0), (&state.output_gradient, 1.0)]) {
                // SAFETY: the caller guarantees that no tensor is borrowed.
                unsafe { tensor.grow(vertex.len(row_count), fill) }?;
            }
        }
        Ok(())
    }

    /// The range of `rows` in the tensors of `vertex`.
    fn compute_value_range(&self, vertex: usize, rows: &Range<usize>) -> Range<usize> {
        let vertex = &self.graph.vertices[vertex];
        if vertex.role == Role::Parameter { 0..vertex.width } else { vertex.len(rows.start)..vertex.len(rows.end) }
    }

    fn count_completed_tasks(&self, layer: usize) -> usize {
        self.states[layer].count_completed_tasks.load(Acquire)
    }

    /// Whether every reader of `vertex` has completed the backward task of `micro_batch`.
    fn has_gradient(&self, vertex: usize, micro_batch: usize) -> bool {
        self.graph
            .iter_successors(vertex)
            .all(|reader| self.count_completed_tasks(reader) > self.settings.micro_batches + micro_batch)
    }

    /// Adds the gradients of the edges that read `vertex` into the first, in declaration order.
    ///
    /// # Safety
    /// The caller owns `rows` of those gradients, by rule 3 or 4, during the lifetime of the result.
    unsafe fn sum_gradients(&self, vertex: usize, rows: &Range<usize>) -> &[f32] {
        let value_range = self.compute_value_range(vertex, rows);
        // SAFETY: the caller owns these ranges, and each edge occurs once.
        let mut parts = self
            .graph
            .iter_gradient_edges(vertex)
            .map(|edge| unsafe { self.gradients[edge].write(value_range.clone()) });
        let Some(sum) = parts.next() else {
            // SAFETY: an output gradient is written only under rule 1.
            return unsafe { self.states[vertex].output_gradient.read(value_range.clone()) };
        };
        parts.for_each(|part| sum.iter_mut().zip(part).for_each(|(sum, part)| *sum += *part));
        sum
    }
}

/// The host's or a device's reference to the network. The first is created from exclusive access, so there is one host
/// and one of each device.
enum Handle<'n, 'm, L> {
    Borrowed(&'n Network<'m, L>),
    #[cfg(feature = "alloc")]
    Owned(alloc::sync::Arc<Network<'m, L>>),
}

impl<'n, 'm, L: Layer> Handle<'n, 'm, L> {
    fn split(self) -> (Host<'n, 'm, L>, impl Iterator<Item = Device<'n, 'm, L>>) {
        self.device_statuses
            .iter()
            .for_each(|status| status.finished_pass.store(self.pass_number.load(Relaxed), Relaxed));
        (
            Host::new(self.clone_handle()),
            (0..self.settings.devices).map(move |index| Device::new(self.clone_handle(), index)),
        )
    }

    fn clone_handle(&self) -> Self {
        match self {
            Self::Borrowed(network) => Self::Borrowed(network),
            #[cfg(feature = "alloc")]
            Self::Owned(network) => Self::Owned(network.clone()),
        }
    }
}

impl<'m, L> Deref for Handle<'_, 'm, L> {
    type Target = Network<'m, L>;

    fn deref(&self) -> &Network<'m, L> {
        match self {
            Self::Borrowed(network) => network,
            #[cfg(feature = "alloc")]
            Self::Owned(network) => network,
        }
    }
}
