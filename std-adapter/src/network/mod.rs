//! A layer-parallel network on threads: each device is one thread, which runs the layers placed on it.
//!
//! Results are bit-identical for any placement. The update callback runs on the caller's thread, while the devices
//! continue with the rest of the pass.
//!
//! ```
//! use embersync::network::{Backward, Forward, Layer, Network, Update};
//!
//! /// Adds one weight to its input.
//! struct Shift;
//!
//! impl Layer for Shift {
//!     fn width(&self, inputs: &[usize], parameters: &[usize]) -> embersync::Result<usize> {
//!         embersync::ensure!(inputs.len() == 1 && parameters == [1], Invalid, "expected one input and one weight");
//!         Ok(inputs[0])
//!     }
//!
//!     fn forward(&mut self, call: Forward<'_>) -> embersync::Result<()> {
//!         call.output.iter_mut().zip(call.inputs[0]).for_each(|(y, x)| *y = x + call.parameters[0][0]);
//!         Ok(())
//!     }
//!
//!     fn backward(&mut self, call: Backward<'_, '_>) -> embersync::Result<()> {
//!         call.parameter_gradients[0][0] += call.output_gradient.iter().sum::<f32>();
//!         if let Some(gradient) = &mut call.input_gradients[0] {
//!             gradient.copy_from_slice(call.output_gradient);
//!         }
//!         Ok(())
//!     }
//! }
//!
//! let mut network = Network::builder(2)
//!     .input("x", 1)
//!     .parameter("w", 1)
//!     .layer("first", 0, &["x"], &["w"], Shift)
//!     .layer("second", 1, &["first"], &["w"], Shift)
//!     .start()?;
//! network.set_rows(3)?;
//! network.values_mut("x")?.copy_from_slice(&[1.0, 2.0, 3.0]);
//! let apply_sgd = |update: Update<'_>| {
//!     update.values[0] -= 0.5 * update.gradient[0];
//!     Ok(())
//! };
//! network.forward_backward(apply_sgd)?;
//! assert_eq!(network.values("w")?, [-3.0]);
//! network.stop()?;
//! # Ok::<(), embersync::Error>(())
//! ```

mod builder;
mod device;

use std::fmt::{self, Debug, Formatter};
use std::time::{Duration, Instant};

pub use builder::NetworkBuilder;
pub use device::DeviceHooks;
use device::{DeviceThreads, PanicSafeLayer};
pub use embersync_core::network::{Backward, Forward, Layer, Phase, Update};
use embersync_core::network::{Host, Pass};
pub use embersync_core::network::{MAX_DEVICES, MAX_LAYER_INPUTS, MAX_MICRO_BATCHES, MAX_NODES};
use embersync_core::{Result, error};

/// A graph of layers and the threads that run it.
///
/// A layer's error or panic, or an error of the update callback, cancels the pass on every device and is
/// returned immediately. The network remains usable. A call that waits returns `TimedOut` after the builder's
/// [`timeout`](NetworkBuilder::timeout).
pub struct Network {
    host: Host<'static, 'static, PanicSafeLayer>,
    threads: DeviceThreads,
    timeout: Duration,
}

impl Debug for Network {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        f.debug_struct("Network")
            .field("is_idle", &self.host.is_idle())
            .field("timeout", &self.timeout)
            .finish_non_exhaustive()
    }
}

impl Network {
    /// Returns a builder for a network on `devices` threads, which are indexed from 0.
    pub fn builder(devices: usize) -> NetworkBuilder {
        NetworkBuilder::new(devices)
    }

    /// Sets the row count of subsequent passes to `rows`, which can be 0. Existing values are preserved.
    ///
    /// # Errors
    /// `Full` if the buffers for `rows` cannot be allocated.
    pub fn set_rows(&mut self, rows: usize) -> Result<()> {
        self.wait_until_idle()?.set_rows(rows)
    }

    /// Returns the values of the node `name`. For a layer, they are its output in the last pass.
    ///
    /// # Errors
    /// Fails if there is no node `name`, or if a pass is running.
    pub fn values(&self, name: &str) -> Result<&[f32]> {
        self.host.values(name)
    }

    /// Returns the values of the node `name` for writing.
    ///
    /// # Errors
    /// Fails unless `name` is an input, an embedding or a parameter.
    pub fn values_mut(&mut self, name: &str) -> Result<&mut [f32]> {
        self.wait_until_idle()?.values_mut(name)
    }

    /// Returns the values of all inputs, embeddings and parameters in declaration order, so that one pull can fill
    /// them.
    pub fn sources_mut(&mut self) -> Result<impl Iterator<Item = &mut [f32]>> {
        self.wait_until_idle()?.sources_mut()
    }

    /// Returns the gradient from which the backward pass starts at the output layer `name`. It is initially all ones,
    /// which is correct for a loss.
    ///
    /// # Errors
    /// Fails unless `name` is a layer that no other layer reads.
    pub fn output_gradient_mut(&mut self, name: &str) -> Result<&mut [f32]> {
        self.wait_until_idle()?.output_gradient_mut(name)
    }

    /// Computes the output of every layer in `phase`.
    pub fn forward(&mut self, phase: Phase) -> Result<()> {
        self.queue_forward(phase)?;
        self.wait_until_idle().map(drop)
    }

    /// Starts a forward pass without waiting. [`fence`](Self::fence) waits for it and returns its error,
    /// as does any other call that takes `&mut self`.
    pub fn queue_forward(&mut self, phase: Phase) -> Result<()> {
        self.begin_pass(Pass::Forward(phase))
    }

    /// Computes the gradients of the preceding forward pass. `update` is called once for each parameter and embedding,
    /// as soon as all layers that read it have finished their backward calls.
    ///
    /// # Errors
    /// Fails unless the previous pass was a forward pass in [`Phase::Training`] with the current row count.
    pub fn backward(&mut self, update: impl FnMut(Update<'_>) -> Result<()>) -> Result<()> {
        self.begin_pass(Pass::Backward)?;
        self.wait_for_pass(update)
    }

    /// Runs [`forward`](Self::forward) in [`Phase::Training`] and [`backward`](Self::backward), with no barrier
    /// between.
    pub fn forward_backward(&mut self, update: impl FnMut(Update<'_>) -> Result<()>) -> Result<()> {
        self.begin_pass(Pass::ForwardBackward)?;
        self.wait_for_pass(update)
    }

    /// Waits until every device has finished the pass and has then run its [`DeviceHooks::fence`].
    pub fn fence(&mut self) -> Result<()> {
        self.wait_until_idle()?;
        self.threads.run_fence_hooks(self.timeout)
    }

    /// Waits for the last pass, runs each [`DeviceHooks::stop`] and joins the threads. Dropping the
    /// network also stops the threads, but cancels the pass, ignores errors and waits at most one second.
    pub fn stop(mut self) -> Result<()> {
        self.wait_until_idle()?;
        self.threads.stop_threads(self.timeout)
    }

    fn begin_pass(&mut self, pass: Pass) -> Result<()> {
        self.wait_until_idle()?.begin(pass)?;
        self.threads.signals.wake_devices();
        Ok(())
    }

    /// Waits for a queued forward pass, or for the layer calls of a failed pass that are still running.
    fn wait_until_idle(&mut self) -> Result<&mut Host<'static, 'static, PanicSafeLayer>> {
        if !self.host.is_idle() {
            self.wait_for_pass(|_| Ok(()))?;
        }
        Ok(&mut self.host)
    }

    fn wait_for_pass(&mut self, mut update: impl FnMut(Update<'_>) -> Result<()>) -> Result<()> {
        let (mut deadline, timeout) = (crate::deadline::Deadline::new(Instant::now(), self.timeout), self.timeout);
        // The guard cancels the pass if an error, or a panic of the update callback, exits this function early.
        let mut guard = std::mem::DropGuard::new(self, Self::cancel_pass);
        let Self { host, threads, .. } = &mut **guard;
        loop {
            let epoch = threads.signals.host.epoch();
            if host.poll(&mut update)? {
                return Ok(());
            }
            let poll_timeout = deadline.poll_timeout();
            if !threads.signals.host.wait(epoch, poll_timeout.unwrap_or_default()) && poll_timeout.is_none() {
                return Err(match host.running_layer() {
                    Some(layer) => error!(TimedOut, "layer {layer:?} is still running after {timeout:?}"),
                    None => error!(TimedOut, "timed out after {timeout:?} waiting for the pass"),
                });
            }
        }
    }

    fn cancel_pass(&mut self) {
        if !self.host.is_idle() {
            self.host.cancel();
            self.threads.signals.wake_devices();
        }
    }
}

impl Drop for Network {
    fn drop(&mut self) {
        self.cancel_pass();
    }
}
