//! A network on two devices, driven from one poll loop.

use embersync_core::Result;
use embersync_core::memory::Arena;
use embersync_core::network::{self, Backward, Forward, Layer, Network, Node, Pass, Settings, Update};

/// `y = w·x`.
struct Scale;

impl Layer for Scale {
    fn width(&self, inputs: &[usize], _: &[usize]) -> Result<usize> {
        Ok(inputs[0])
    }

    fn forward(&mut self, call: Forward<'_>) -> Result<()> {
        call.output.iter_mut().zip(call.inputs[0]).for_each(|(y, x)| *y = call.parameters[0][0] * x);
        Ok(())
    }

    fn backward(&mut self, call: Backward<'_, '_>) -> Result<()> {
        for (index, gradient) in call.output_gradient.iter().enumerate() {
            call.parameter_gradients[0][0] += gradient * call.inputs[0][index];
            if let Some(input_gradient) = &mut call.input_gradients[0] {
                input_gradient[index] = gradient * call.parameters[0][0];
            }
        }
        Ok(())
    }
}

pub(crate) fn test_network() -> Result<()> {
    const SETTINGS: Settings = Settings { devices: 2, micro_batches: 2, max_rows: 4 };
    let mut storage = Arena::<{ network::bytes_for::<Scale>(SETTINGS, 5, 4, 4) }>::EMPTY;
    let nodes = [
        Node::input("x", 1),
        Node::parameter("u", 1),
        Node::parameter("v", 1),
        Node::layer("first", 0, &["x"], &["u"], Scale),
        Node::layer("second", 1, &["first"], &["v"], Scale),
    ];
    let mut network = Network::new(&mut storage.memory(), SETTINGS, nodes)?;
    let (mut host, devices) = network.split();
    let mut devices: heapless::Vec<_, 2> = devices.collect();

    host.set_rows(4)?;
    host.values_mut("x")?.copy_from_slice(&[1.0, 2.0, 3.0, 4.0]);
    host.values_mut("u")?[0] = 3.0;
    host.values_mut("v")?[0] = 5.0;
    host.begin(Pass::ForwardBackward)?;
    let apply_sgd = |update: Update<'_>| {
        update.values[0] -= 0.5 * update.gradient[0];
        Ok(())
    };
    while !host.poll(apply_sgd)? {
        devices.iter_mut().for_each(|device| _ = device.poll());
    }
    let (u, v) = (host.values("u")?[0], host.values("v")?[0]);
    defmt::info!("network: {=[?]}, then u = {=f32} and v = {=f32}", host.values("second")?, u, v);
    Ok(())
}
