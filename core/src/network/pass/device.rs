//! A device's part of a pass: it runs its layers in schedule order, each once its inputs are ready.

use core::ops::Range;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::{Handle, Network, Pass};
use crate::Result;
use crate::debug::impl_debug;
use crate::network::{Backward, Forward, Layer, MAX_LAYER_INPUTS, Phase};

type EdgeVec<T> = heapless::Vec<T, MAX_LAYER_INPUTS>;

/// The host or a device, which may be able to make progress after a wake-up.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WakeTarget {
    /// The [`Host`](super::Host).
    Host,
    /// The [`Device`] with this index.
    Device(usize),
}

/// Runs the layers that are assigned to one device.
pub struct Device<'n, 'm, L> {
    network: Handle<'n, 'm, L>,
    index: usize,
    /// The current pass and its remaining tasks.
    current_pass: Option<(Pass, Range<usize>)>,
}

impl_debug!([L] Device<'_, '_, L> { index });

impl<'n, 'm, L: Layer> Device<'n, 'm, L> {
    pub(super) fn new(network: Handle<'n, 'm, L>, index: usize) -> Self {
        Self { network, index, current_pass: None }
    }

    /// Runs at most one micro-batch of one layer. Returns false if there is nothing to do until the host or another
    /// device makes progress. A layer's error is returned by the host's `poll`.
    pub fn poll(&mut self) -> bool {
        self.poll_and_wake(|_| {})
    }

    /// Like [`poll`](Self::poll), and calls `wake` for each target that may now be able to make progress.
    pub fn poll_and_wake(&mut self, mut wake: impl FnMut(WakeTarget)) -> bool {
        let network = &*self.network;
        let status = &network.device_statuses[self.index];
        let pass_number = network.pass_number.load(Acquire);
        if pass_number == status.finished_pass.load(Relaxed) {
            return false;
        }
        let (pass, tasks) = self.current_pass.get_or_insert_with(|| {
            let pass = Pass::ALL[network.pass.load(Relaxed)];
            (pass, pass.select_tasks(network.schedule.get_device_tasks(self.index)))
        });
        if Range::is_empty(tasks) || network.is_cancelled.load(Relaxed) {
            self.current_pass = None;
            status.finished_pass.store(pass_number, Release);
            wake(WakeTarget::Host);
            return true;
        }

        let layer = network.schedule.get_layer(tasks.start);
        let task = Task::next_for_layer(network, layer);
        if !task.is_ready() {
            return false;
        }
        status.running_layer.store(layer, Relaxed);
        // SAFETY: the schedule assigns a layer to one device, which has one `Device` value, and the task is ready.
        let result = unsafe { task.run(if let Pass::Forward(phase) = *pass { phase } else { Phase::Training }) };
        status.running_layer.store(usize::MAX, Relaxed);
        match result {
            Ok(()) => {
                tasks.start += 1;
                network.states[layer].count_completed_tasks.store(task.sequence_number + 1, Release);
                task.wake_waiters(wake);
            }
            Err(error) => {
                // SAFETY: `has_failed` is not set yet: a device fails at most once in a pass, because that cancels the
                // pass.
                *unsafe { status.error.get() } = Some(network.graph.add_layer_context(layer, &error));
                status.has_failed.store(true, Release);
                network.is_cancelled.store(true, Relaxed);
                (0..network.settings.devices).map(WakeTarget::Device).chain([WakeTarget::Host]).for_each(wake);
            }
        }
        true
    }
}

/// One micro-batch of one layer, in one direction.
struct Task<'a, 'm, L> {
    network: &'a Network<'m, L>,
    layer: usize,
    /// The number of tasks that the layer has completed in this pass.
    sequence_number: usize,
    micro_batch: usize,
    is_backward: bool,
}

impl<'a, 'm, L: Layer> Task<'a, 'm, L> {
    fn next_for_layer(network: &'a Network<'m, L>, layer: usize) -> Self {
        let (sequence_number, micro_batch_count) =
            (network.count_completed_tasks(layer), network.settings.micro_batches);
        Self {
            network,
            layer,
            sequence_number,
            micro_batch: sequence_number % micro_batch_count,
            is_backward: sequence_number >= micro_batch_count,
        }
    }

    fn is_ready(&self) -> bool {
        match self.is_backward {
            true => self.network.has_gradient(self.layer, self.micro_batch),
            false => self
                .network
                .graph
                .iter_predecessors(self.layer)
                .all(|input| self.network.count_completed_tasks(input) > self.micro_batch),
        }
    }

    fn compute_row_range(&self) -> Range<usize> {
        let (row_count, micro_batch_count) =
            (self.network.row_count.load(Relaxed), self.network.settings.micro_batches);
        let get_start = |micro_batch: usize| {
            row_count / micro_batch_count * micro_batch + micro_batch.min(row_count % micro_batch_count)
        };
        get_start(self.micro_batch)..get_start(self.micro_batch + 1)
    }

    /// # Safety
    /// The caller is the layer's device, and the task is ready.
    unsafe fn run(&self, phase: Phase) -> Result<()> {
        let Self { network, micro_batch, .. } = *self;
        let (graph, rows) = (&network.graph, self.compute_row_range());
        let (vertex, state) = (&graph.vertices[self.layer], &network.states[self.layer]);
        let Some(layer) = &state.layer else { return Ok(()) };
        // SAFETY: only its device accesses a layer.
        let layer = unsafe { layer.get() };
        // SAFETY: rule 2 for layers, whose counts `is_ready` has checked, and rule 4 for other vertices.
        let read_values =
            |from: usize| unsafe { network.states[from].values.read(network.compute_value_range(from, &rows)) };
        let collect_values = |edges: &Range<usize>| -> EdgeVec<_> {
            edges.clone().map(|edge| read_values(graph.edges[edge].from)).collect()
        };
        let (inputs, parameters) = (&collect_values(&vertex.inputs), &collect_values(&vertex.parameters));
        if !self.is_backward {
            // SAFETY: rule 2: this task is not counted yet.
            let output = unsafe { state.values.write(network.compute_value_range(self.layer, &rows)) };
            return layer.forward(Forward { phase, micro_batch, rows, inputs, parameters, output });
        }

        // SAFETY: rule 3: these are the layer's own edges, and this task is not counted yet.
        let get_gradient = |edge: usize| unsafe {
            network.gradients[edge].write(network.compute_value_range(graph.edges[edge].from, &rows))
        };
        let mut input_gradients: EdgeVec<_> =
            vertex.inputs.clone().map(|edge| graph.edges[edge].has_gradient.then(|| get_gradient(edge))).collect();
        let mut parameter_gradients: EdgeVec<_> = vertex.parameters.clone().map(get_gradient).collect();
        if micro_batch == 0 {
            parameter_gradients.iter_mut().for_each(|gradient| gradient.fill(0.0));
        }
        layer.backward(Backward {
            micro_batch,
            inputs,
            parameters,
            output: read_values(self.layer),
            // SAFETY: rule 3: `is_ready` has checked the counts of all readers.
            output_gradient: unsafe { network.sum_gradients(self.layer, &rows) },
            input_gradients: &mut input_gradients,
            parameter_gradients: &mut parameter_gradients,
            rows,
        })
    }

    fn wake_waiters(&self, mut wake: impl FnMut(WakeTarget)) {
        let graph = &self.network.graph;
        let vertex = &graph.vertices[self.layer];
        let wake_device = |other: usize| match graph.vertices[other].device {
            device if device == vertex.device => {}
            device => wake(WakeTarget::Device(device)),
        };
        if !self.is_backward {
            return graph.iter_successors(self.layer).for_each(wake_device);
        }
        graph.iter_predecessors(self.layer).for_each(wake_device);
        let is_last = self.micro_batch + 1 == self.network.settings.micro_batches;
        if is_last && graph.edges[vertex.incoming_edges()].iter().any(|edge| graph.vertices[edge.from].is_updated()) {
            wake(WakeTarget::Host);
        }
    }
}
