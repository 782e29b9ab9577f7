//! Declares a network and starts its threads.

use std::fmt::{self, Debug, Formatter};
use std::time::Duration;

use embersync_core::memory::{Heap, Memory};
use embersync_core::network::{self, Layer, Node, Settings};
use embersync_core::time::Timeouts;
use embersync_core::{Result, ensure};

use super::Network;
use super::device::{DeviceHooks, DeviceThreads, PanicSafeLayer};

/// Declares the nodes of a [`Network`]. Nodes refer to each other by name, and can be added in any order.
#[must_use]
pub struct NetworkBuilder {
    settings: Settings,
    timeout: Duration,
    nodes: Vec<NodeDeclaration>,
    hooks: Vec<(usize, Box<dyn DeviceHooks>)>,
}

struct NodeDeclaration {
    name: String,
    inputs: Vec<String>,
    parameters: Vec<String>,
    kind: NodeKind,
}

enum NodeKind {
    /// The width.
    Input(usize),
    /// The width.
    Embedding(usize),
    /// The number of weights.
    Parameter(usize),
    /// The device index and the layer.
    Layer(usize, PanicSafeLayer),
}

impl Debug for NetworkBuilder {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        f.debug_struct("NetworkBuilder")
            .field("devices", &self.settings.devices)
            .field("micro_batches", &self.settings.micro_batches)
            .field("timeout", &self.timeout)
            .field("node_count", &self.nodes.len())
            .finish_non_exhaustive()
    }
}

impl NetworkBuilder {
    pub(super) fn new(devices: usize) -> Self {
        let settings = Settings { devices, micro_batches: 1, max_rows: usize::MAX };
        // The timeout error of a collective inside a layer names the missing ranks, so that timeout must expire first.
        Self { settings, timeout: 2 * Timeouts::DEFAULT.fail, nodes: Vec::new(), hooks: Vec::new() }
    }

    /// Splits each pass into `micro_batch_count` near-equal row ranges, so that a pipeline's devices run concurrently.
    pub fn micro_batches(mut self, micro_batch_count: usize) -> Self {
        self.settings.micro_batches = micro_batch_count;
        self
    }

    /// Sets the maximum duration of a pass or a hook. The default is 20 minutes.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = timeout;
        self
    }

    /// Sets the `hooks` that run on the thread of `device` at its start, at each fence and at its stop.
    pub fn hooks(mut self, device: usize, hooks: impl DeviceHooks) -> Self {
        self.hooks.retain(|(other_device, _)| *other_device != device);
        self.hooks.push((device, Box::new(hooks)));
        self
    }

    /// Adds the node `name`, with `width` values per row and no gradient. Use it for data such as labels.
    pub fn input(self, name: &str, width: usize) -> Self {
        self.add_node(name, &[], &[], NodeKind::Input(width))
    }

    /// Adds the node `name`, with `width` values per row, whose gradient is passed to the update callback.
    pub fn embedding(self, name: &str, width: usize) -> Self {
        self.add_node(name, &[], &[], NodeKind::Embedding(width))
    }

    /// Adds the node `name`, with `len` zero-initialized weights that any number of layers can share.
    pub fn parameter(self, name: &str, len: usize) -> Self {
        self.add_node(name, &[], &[], NodeKind::Parameter(len))
    }

    /// Adds `layer` as the node `name` on `device`. `inputs` lists input, embedding or layer nodes, and `parameters`
    /// lists parameter nodes.
    pub fn layer(
        self,
        name: &str,
        device: usize,
        inputs: &[&str],
        parameters: &[&str],
        layer: impl Layer + Send + 'static,
    ) -> Self {
        self.add_node(name, inputs, parameters, NodeKind::Layer(device, PanicSafeLayer(Box::new(layer))))
    }

    fn add_node(mut self, name: &str, inputs: &[&str], parameters: &[&str], kind: NodeKind) -> Self {
        let to_strings = |names: &[&str]| names.iter().map(ToString::to_string).collect();
        self.nodes.push(NodeDeclaration {
            name: name.into(),
            inputs: to_strings(inputs),
            parameters: to_strings(parameters),
            kind,
        });
        self
    }

    /// Validates the graph, starts the threads and waits for each [`DeviceHooks::start`].
    ///
    /// # Errors
    /// A cycle, an unknown node or device, or shapes that [`Layer::width`] rejects; the message names the layer. Also
    /// the error of a start hook, or `Io` if a thread cannot be spawned.
    pub fn start(self) -> Result<Network> {
        let Self { settings, timeout, nodes, hooks } = self;
        let (names, kinds): (Vec<_>, Vec<_>) =
            nodes.into_iter().map(|node| ((node.name, [node.inputs, node.parameters]), node.kind)).unzip();
        let dependencies: Vec<[Vec<&str>; 2]> = names
            .iter()
            .map(|(_, dependencies)| dependencies.each_ref().map(|list| list.iter().map(String::as_str).collect()))
            .collect();
        let nodes =
            names.iter().zip(&dependencies).zip(kinds).map(|(((name, _), [inputs, parameters]), kind)| match kind {
                NodeKind::Input(width) => Node::input(name, width),
                NodeKind::Embedding(width) => Node::embedding(name, width),
                NodeKind::Parameter(len) => Node::parameter(name, len),
                NodeKind::Layer(device, layer) => Node::layer(name, device, inputs, parameters, layer),
            });
        let mut memory = Memory::growable(Heap::new(usize::MAX));
        let (host, devices) = network::Network::new(&mut memory, settings, nodes.collect::<Vec<_>>())?.into_split();

        let mut hooks_by_device: Vec<Box<dyn DeviceHooks>> = (0..settings.devices).map(|_| Box::new(()) as _).collect();
        for (device, hooks) in hooks {
            ensure!(
                device < settings.devices,
                Invalid,
                "hooks: device {device} is out of range for {} devices",
                settings.devices
            );
            hooks_by_device[device] = hooks;
        }
        Ok(Network {
            host,
            threads: DeviceThreads::spawn_threads(devices.zip(hooks_by_device).collect(), timeout)?,
            timeout,
        })
    }
}
