//! The host's part of a pass: it sets the inputs, begins the pass, and receives gradients and outputs.

use core::ops::Range;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::{Handle, Pass};
use crate::debug::impl_debug;
use crate::network::graph::Role;
use crate::network::{Layer, Phase};
use crate::{Result, ensure};

/// A parameter or embedding whose gradient is complete. No layer reads it again in this pass.
#[non_exhaustive]
pub struct Update<'a> {
    /// Its name.
    pub name: &'a str,
    /// Its index among the declared nodes.
    pub node: usize,
    /// Its values, which may be changed in place.
    pub values: &'a mut [f32],
    /// Its gradient, summed over micro-batches in order, then over layers in declaration order.
    pub gradient: &'a [f32],
}

impl_debug!([] Update<'_> { name, node });

/// Sets a network's inputs, begins its passes and receives their results.
///
/// Call [`set_rows`](Self::set_rows), fill the inputs and parameters, [`begin`](Self::begin) a pass, and
/// [`poll`](Self::poll) until it ends, while the devices are polled too. Unless the network [`is_idle`](Self::is_idle),
/// the methods that access values or begin a pass return `Invalid`, as they do for an unknown node name.
pub struct Host<'n, 'm, L> {
    network: Handle<'n, 'm, L>,
    /// The pass whose end `poll` has not reported yet.
    active_pass: Option<Pass>,
    can_run_backward: bool,
}

impl_debug!([L] Host<'_, '_, L> { active_pass });

impl<'n, 'm, L: Layer> Host<'n, 'm, L> {
    pub(super) fn new(network: Handle<'n, 'm, L>) -> Self {
        Self { network, active_pass: None, can_run_backward: false }
    }

    /// Whether no pass is active and every device has finished the last one.
    pub fn is_idle(&self) -> bool {
        self.active_pass.is_none() && self.have_devices_finished()
    }

    /// Sets the number of rows of later passes to `row_count`, which may be 0. Existing values are kept.
    ///
    /// # Errors
    /// `Full` if `row_count` exceeds [`Settings::max_rows`](crate::network::Settings::max_rows), or memory is
    /// exhausted.
    pub fn set_rows(&mut self, row_count: usize) -> Result<()> {
        self.ensure_idle()?;
        let max_rows = self.network.settings.max_rows;
        ensure!(
            row_count <= max_rows,
            Full("row_count exceeds max_rows"),
            "row_count {row_count} exceeds max_rows {max_rows}"
        );
        // SAFETY: rule 1, and `&mut self` ends every borrow of a tensor.
        unsafe { self.network.grow(row_count) }?;
        self.network.row_count.store(row_count, Relaxed);
        self.can_run_backward = false;
        Ok(())
    }

    /// Returns the values of the node `name`. For a layer, they are its output in the last pass.
    pub fn values(&self, name: &str) -> Result<&[f32]> {
        let (vertex, value_range) = self.locate_node(name)?;
        // SAFETY: rule 1, and no pass can begin while `self` is borrowed.
        Ok(unsafe { self.network.states[vertex].values.read(value_range) })
    }

    /// Returns the values of the input, embedding or parameter `name`, for writing.
    pub fn values_mut(&mut self, name: &str) -> Result<&mut [f32]> {
        let (vertex, value_range) = self.locate_node(name)?;
        ensure!(
            self.network.graph.vertices[vertex].role != Role::Layer,
            Invalid("a layer's output is read-only"),
            "{name:?} is a layer's output"
        );
        self.can_run_backward = false;
        // SAFETY: rule 1, and `self` stays borrowed exclusively.
        Ok(unsafe { self.network.states[vertex].values.write(value_range) })
    }

    /// Returns the values of every input, embedding and parameter, in declaration order, so that one pull can fill them
    /// all.
    pub fn sources_mut(&mut self) -> Result<impl Iterator<Item = &mut [f32]>> {
        self.ensure_idle()?;
        self.can_run_backward = false;
        let (network, rows) = (&*self.network, self.row_range());
        let sources = network.states.iter().enumerate().filter(|(_, state)| state.layer.is_none());
        // SAFETY: rule 1, `self` stays borrowed exclusively, and each vertex occurs once.
        Ok(sources
            .map(move |(vertex, state)| unsafe { state.values.write(network.compute_value_range(vertex, &rows)) }))
    }

    /// Returns the gradient from which the backward pass starts at `name`, a layer that no other layer reads. It is
    /// initially all ones, which is correct for a loss.
    pub fn output_gradient_mut(&mut self, name: &str) -> Result<&mut [f32]> {
        let (vertex, value_range) = self.locate_node(name)?;
        ensure!(
            self.network.graph.vertices[vertex].is_output(),
            Invalid("the node is not an output layer"),
            "node {name:?} is not an output layer: another layer reads it"
        );
        // SAFETY: rule 1, and `self` stays borrowed exclusively.
        Ok(unsafe { self.network.states[vertex].output_gradient.write(value_range) })
    }

    /// Begins `pass`. Every device must then be polled.
    ///
    /// # Errors
    /// `Invalid` for a backward pass that does not directly follow a forward pass in training.
    pub fn begin(&mut self, pass: Pass) -> Result<()> {
        self.ensure_idle()?;
        ensure!(
            pass != Pass::Backward || self.can_run_backward,
            Invalid,
            "backward must follow a forward pass in training, with no input changed since"
        );
        let network = &*self.network;
        let first_task = pass.select_tasks(0..2 * network.settings.micro_batches).start;
        for state in network.states.iter() {
            state.count_completed_tasks.store(if state.layer.is_some() { first_task } else { 0 }, Relaxed);
        }
        network.device_statuses.iter().for_each(|status| status.has_failed.store(false, Relaxed));
        network.is_cancelled.store(false, Relaxed);
        network.pass.store(Pass::ALL.iter().take_while(|other| **other != pass).count(), Relaxed);
        network.pass_number.store(network.pass_number.load(Relaxed).wrapping_add(1), Release);
        (self.active_pass, self.can_run_backward) = (Some(pass), false);
        Ok(())
    }

    /// Calls `update` for each parameter and embedding whose gradient has become complete, once per backward pass.
    /// Returns whether the network is now idle.
    ///
    /// # Errors
    /// An error of a layer or of `update` cancels the pass, and is returned immediately and only once. Other devices
    /// may still be running a layer, so keep polling until the network is idle before using it again.
    pub fn poll(&mut self, update: impl FnMut(Update<'_>) -> Result<()>) -> Result<bool> {
        // Loaded first, so that everything that the devices wrote before finishing is visible below.
        let have_finished = self.have_devices_finished();
        let Some(pass) = self.active_pass else { return Ok(have_finished) };
        self.take_failure().and_then(|()| self.run_ready_updates(update)).inspect_err(|_| self.cancel())?;
        if have_finished {
            (self.active_pass, self.can_run_backward) = (None, pass == Pass::Forward(Phase::Training));
        }
        Ok(have_finished)
    }

    /// Cancels the active pass, if there is one. Each device stops when it is next polled.
    pub fn cancel(&mut self) {
        if self.active_pass.take().is_some() {
            self.network.is_cancelled.store(true, Relaxed);
        }
    }

    /// The name of a layer that a device is running, for the error message of a timeout.
    pub fn running_layer(&self) -> Option<&str> {
        let vertices = &self.network.graph.vertices;
        self.network
            .device_statuses
            .iter()
            .find_map(|status| vertices.get(status.running_layer.load(Relaxed)))
            .map(|layer| &*layer.name)
    }

    fn take_failure(&mut self) -> Result<()> {
        let failed_device = self.network.device_statuses.iter().find(|status| status.has_failed.load(Acquire));
        // SAFETY: setting `has_failed` transfers ownership of the error to the host.
        failed_device.and_then(|status| unsafe { status.error.get() }.take()).map_or(Ok(()), Err)
    }

    fn run_ready_updates(&mut self, mut update: impl FnMut(Update<'_>) -> Result<()>) -> Result<()> {
        let (network, rows) = (&*self.network, self.row_range());
        let last_micro_batch = network.settings.micro_batches - 1;
        for (node, (vertex, state)) in network.graph.vertices.iter().zip(network.states.iter()).enumerate() {
            if vertex.is_updated()
                && state.count_completed_tasks.load(Relaxed) == 0
                && network.has_gradient(node, last_micro_batch)
            {
                state.count_completed_tasks.store(1, Relaxed);
                // SAFETY: rule 4: all readers have completed all their tasks.
                let (values, gradient) = unsafe {
                    (state.values.write(network.compute_value_range(node, &rows)), network.sum_gradients(node, &rows))
                };
                update(Update { name: &vertex.name, node, values, gradient })?;
            }
        }
        Ok(())
    }

    fn row_range(&self) -> Range<usize> {
        0..self.network.row_count.load(Relaxed)
    }

    fn have_devices_finished(&self) -> bool {
        let pass_number = self.network.pass_number.load(Relaxed);
        self.network.device_statuses.iter().all(|status| status.finished_pass.load(Acquire) == pass_number)
    }

    fn ensure_idle(&self) -> Result<()> {
        ensure!(self.is_idle(), Invalid, "a pass is in progress");
        Ok(())
    }

    fn locate_node(&self, name: &str) -> Result<(usize, Range<usize>)> {
        self.ensure_idle()?;
        let vertex = self.network.graph.find_vertex(name)?;
        Ok((vertex, self.network.compute_value_range(vertex, &self.row_range())))
    }
}
