//! Compares two devices with one, on two towers and on a chain of dense layers.
//!
//!     cargo bench -p embersync-tests --bench network

#[allow(unsafe_code)]
#[path = "../../std-adapter/cli/src/model/gemm.rs"]
mod gemm;

use std::time::Instant;

use embersync::Result;
use embersync::network::{Backward, Forward, Layer, Network, Update};
use embersync_tests::timing::compute_median;
use gemm::Matrix;

const ROW_COUNT: usize = 1024;
const WIDTH: usize = 256;
const LAYER_COUNT: usize = 8;
const ROUNDS: usize = 15;
const PASSES_PER_ROUND: usize = 10;

/// A multiplication by a square weight matrix.
struct MatMul;

impl Layer for MatMul {
    fn width(&self, _: &[usize], _: &[usize]) -> Result<usize> {
        Ok(WIDTH)
    }

    fn forward(&mut self, call: Forward<'_>) -> Result<()> {
        Matrix::new(call.inputs[0], WIDTH).multiply(Matrix::new(call.parameters[0], WIDTH), call.output);
        Ok(())
    }

    fn backward(&mut self, call: Backward<'_, '_>) -> Result<()> {
        let [input, weights, gradient] =
            [call.inputs[0], call.parameters[0], call.output_gradient].map(|values| Matrix::new(values, WIDTH));
        input.transposed().multiply_add(gradient, call.parameter_gradients[0]);
        call.input_gradients.iter_mut().flatten().for_each(|output| gradient.multiply(weights.transposed(), output));
        Ok(())
    }
}

/// Places the second half of the layers on the last device. Unless `is_chain` is set, that half reads the input.
fn start_network(is_chain: bool, devices: usize, micro_batches: usize) -> Result<Network> {
    let mut builder = Network::builder(devices).micro_batches(micro_batches).embedding("x", WIDTH);
    for index in 0..LAYER_COUNT {
        let is_first = index == 0 || (!is_chain && index == LAYER_COUNT / 2);
        let input = if is_first { "x".into() } else { format!("layer{}", index - 1) };
        let (name, weights, device) =
            (format!("layer{index}"), format!("weights{index}"), index * devices / LAYER_COUNT);
        builder = builder.parameter(&weights, WIDTH * WIDTH).layer(&name, device, &[&input], &[&weights], MatMul);
    }
    let mut network = builder.start()?;
    network.set_rows(ROW_COUNT)?;
    network.sources_mut()?.for_each(|values| values.fill(1.0 / WIDTH as f32));
    Ok(network)
}

/// Returns the milliseconds per forward and backward pass, with an SGD step in the update callback.
fn measure_pass(network: &mut Network) -> Result<f64> {
    let apply_sgd = |update: Update<'_>| {
        update.values.iter_mut().zip(update.gradient).for_each(|(value, gradient)| *value -= 1e-9 * gradient);
        Ok(())
    };
    let start = Instant::now();
    (0..PASSES_PER_ROUND).try_for_each(|_| network.forward_backward(apply_sgd))?;
    Ok(start.elapsed().as_secs_f64() * 1e3 / PASSES_PER_ROUND as f64)
}

fn main() -> Result<()> {
    println!(
        "{LAYER_COUNT} layers of {WIDTH} x {WIDTH} and {ROW_COUNT} rows; medians of {ROUNDS} alternating rounds, in ms"
    );
    for (name, is_chain, micro_batches) in [("two towers", false, 1), ("chain", true, 8)] {
        let mut variants = Vec::new();
        for (devices, micro_batches) in [(1, 1), (1, micro_batches), (2, micro_batches)] {
            variants.push((start_network(is_chain, devices, micro_batches)?, Vec::new()));
        }
        for _ in 0..ROUNDS {
            variants.iter_mut().try_for_each(|(network, times)| measure_pass(network).map(|time| times.push(time)))?;
        }
        let [unsplit_ms, one_device_ms, two_device_ms] =
            [0, 1, 2].map(|index| compute_median(variants[index].1.clone()));
        println!(
            "{name}, {micro_batches} micro-batches: one device {one_device_ms:.2}, two {two_device_ms:.2}: \
             {:.2} times as fast; one device without micro-batches {unsplit_ms:.2}: {:.2} times",
            one_device_ms / two_device_ms,
            unsplit_ms / two_device_ms
        );
    }
    Ok(())
}
