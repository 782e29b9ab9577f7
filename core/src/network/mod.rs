//! A layer-parallel network: an acyclic graph of layers, each assigned to a device.
//!
//! [`Network::new`] validates the graph and computes each device's schedule. [`Network::split`] then returns one
//! [`Host`], which fills the inputs, begins passes and receives gradients, and one [`Device`] per device, which runs
//! layers. None of them blocks, so they can have a thread each or share one loop, with bit-identical results.
//!
//! ```
//! use core::mem::MaybeUninit;
//! use embersync_core::network::{self, Backward, Forward, Layer, Network, Node, Pass, Settings, Update};
//! use embersync_core::{Result, ensure, memory::Memory};
//!
//! /// Multiplies its input by one weight.
//! struct Scale;
//!
//! impl Layer for Scale {
//!     fn width(&self, inputs: &[usize], parameters: &[usize]) -> Result<usize> {
//!         ensure!(inputs.len() == 1 && parameters == [1], Invalid, "expected one input and one weight");
//!         Ok(inputs[0])
//!     }
//!
//!     fn forward(&mut self, call: Forward<'_>) -> Result<()> {
//!         call.output.iter_mut().zip(call.inputs[0]).for_each(|(y, x)| *y = call.parameters[0][0] * x);
//!         Ok(())
//!     }
//!
//!     fn backward(&mut self, call: Backward<'_, '_>) -> Result<()> {
//!         for (i, dy) in call.output_gradient.iter().enumerate() {
//!             call.parameter_gradients[0][0] += dy * call.inputs[0][i];
//!             if let Some(dx) = &mut call.input_gradients[0] {
//!                 dx[i] = dy * call.parameters[0][0];
//!             }
//!         }
//!         Ok(())
//!     }
//! }
//!
//! const SETTINGS: Settings = Settings { devices: 2, micro_batches: 2, max_rows: 2 };
//! let mut bytes = [MaybeUninit::uninit(); network::bytes_for::<Scale>(SETTINGS, 4, 4, 2)];
//! let nodes = [
//!     Node::input("x", 1),
//!     Node::parameter("w", 1),
//!     Node::layer("first", 0, &["x"], &["w"], Scale),
//!     Node::layer("second", 1, &["first"], &["w"], Scale),
//! ];
//! let mut network = Network::new(&mut Memory::lent(&mut bytes), SETTINGS, nodes)?;
//! let (mut host, mut devices) = network.split();
//! let mut devices = [devices.next().unwrap(), devices.next().unwrap()];
//!
//! host.set_rows(2)?;
//! host.values_mut("x")?.copy_from_slice(&[1.0, 2.0]);
//! host.values_mut("w")?[0] = 3.0;
//! host.begin(Pass::ForwardBackward)?;
//! let apply_sgd = |update: Update<'_>| {
//!     update.values[0] -= 0.5 * update.gradient[0];
//!     Ok(())
//! };
//! while !host.poll(apply_sgd)? {
//!     devices.iter_mut().for_each(|device| _ = device.poll());
//! }
//! assert_eq!(host.values("second")?, [9.0, 18.0]);
//! assert_eq!(host.values("w")?, [3.0 - 0.5 * 18.0]);
//! # Ok::<(), embersync_core::Error>(())
//! ```

mod graph;
mod layer;
#[allow(unsafe_code)]
mod pass;
mod schedule;

pub use graph::Node;
pub use layer::{Backward, Forward, Layer, Phase};
pub use pass::{Device, Host, Network, Pass, Update, WakeTarget, bytes_for};

use crate::{Result, ensure};

/// The maximum number of inputs of a layer, and also of its parameters.
pub const MAX_LAYER_INPUTS: usize = 8;
/// The maximum number of inputs, parameters and layers of a network, in total.
pub const MAX_NODES: usize = 4096;
/// The maximum number of devices of a network.
pub const MAX_DEVICES: usize = 256;
/// The maximum number of micro-batches of a pass.
pub const MAX_MICRO_BATCHES: usize = 1024;

/// The settings of a [`Network`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Settings {
    /// The number of devices, which are numbered from 0.
    pub devices: usize,
    /// The number of equal row ranges into which a pass is split, so that the devices of a pipeline run concurrently.
    pub micro_batches: usize,
    /// The maximum number of rows of a pass. Growable memory is allocated only for the rows in use.
    pub max_rows: usize,
}

impl Settings {
    fn check(self) -> Result<()> {
        let Self { devices, micro_batches, .. } = self;
        ensure!(
            (1..=MAX_DEVICES).contains(&devices),
            Invalid("devices is out of range"),
            "devices must be 1 to {MAX_DEVICES}, got {devices}"
        );
        ensure!(
            (1..=MAX_MICRO_BATCHES).contains(&micro_batches),
            Invalid("micro_batches is out of range"),
            "micro_batches must be 1 to {MAX_MICRO_BATCHES}, got {micro_batches}"
        );
        Ok(())
    }
}
