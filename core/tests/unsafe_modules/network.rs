//! The tensors that a network's host and devices share.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;

use embersync_core::Result;
use embersync_core::network::{Backward, Forward, Layer, Network, Node, Pass, Settings};

use crate::{new_memory, wait_until};

/// Adds its inputs.
struct Sum;

impl Layer for Sum {
    fn width(&self, inputs: &[usize], _: &[usize]) -> Result<usize> {
        Ok(inputs[0])
    }

    fn forward(&mut self, call: Forward<'_>) -> Result<()> {
        for (index, output) in call.output.iter_mut().enumerate() {
            *output = call.inputs.iter().map(|input| input[index]).sum();
        }
        Ok(())
    }

    fn backward(&mut self, call: Backward<'_, '_>) -> Result<()> {
        call.input_gradients.iter_mut().flatten().for_each(|gradient| gradient.copy_from_slice(call.output_gradient));
        Ok(())
    }
}

#[test]
fn tensors_grow_between_passes_on_several_threads() -> Result<()> {
    let nodes = [
        Node::embedding("x", 3),
        Node::layer("left", 0, &["x"], &[], Sum),
        Node::layer("right", 1, &["x", "x"], &[], Sum),
        Node::layer("output", 0, &["left", "right"], &[], Sum),
    ];
    let settings = Settings { devices: 2, micro_batches: 3, max_rows: 1000 };
    let (mut host, devices) = Network::new(&mut new_memory(), settings, nodes)?.into_split();
    let is_finished = &AtomicBool::new(false);
    thread::scope(|scope| {
        for mut device in devices {
            scope.spawn(move || wait_until(|| (!device.poll() && is_finished.load(Relaxed)).then_some(())));
        }
        let result = [1, 0, 2, 50, 7, 1000].into_iter().try_for_each(|row_count| {
            host.set_rows(row_count)?;
            host.values_mut("x")?.fill(2.0);
            host.begin(Pass::ForwardBackward)?;
            let mut gradient = None;
            wait_until(|| {
                let is_idle = host.poll(|update| {
                    gradient = Some(update.gradient.to_vec());
                    Ok(())
                });
                is_idle.unwrap().then_some(())
            });
            assert_eq!(host.values("output")?, vec![6.0; 3 * row_count]);
            assert_eq!(gradient, Some(vec![3.0; 3 * row_count]));
            Ok(())
        });
        is_finished.store(true, Relaxed);
        result
    })
}
