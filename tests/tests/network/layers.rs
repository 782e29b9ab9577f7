//! Small layers for the tests.

use embersync::network::{Backward, Forward, Layer};
use embersync::{Result, ensure};

/// `y = tanh(w · Σ inputs)` for each column, whose rounding depends on the summation order.
pub(crate) struct TanhLayer;

impl Layer for TanhLayer {
    fn width(&self, inputs: &[usize], parameters: &[usize]) -> Result<usize> {
        ensure!(
            inputs.iter().all(|&width| parameters == [width]),
            Mismatch,
            "input widths {inputs:?} do not match parameter lengths {parameters:?}"
        );
        Ok(parameters[0])
    }

    fn forward(&mut self, call: Forward<'_>) -> Result<()> {
        let weights = call.parameters[0];
        for (index, output) in call.output.iter_mut().enumerate() {
            *output =
                (weights[index % weights.len()] * call.inputs.iter().map(|input| input[index]).sum::<f32>()).tanh();
        }
        Ok(())
    }

    fn backward(&mut self, call: Backward<'_, '_>) -> Result<()> {
        let weights = call.parameters[0];
        for (index, (output, gradient)) in call.output.iter().zip(call.output_gradient).enumerate() {
            let (column, preactivation_gradient) = (index % weights.len(), gradient * (1.0 - output * output));
            call.parameter_gradients[0][column] +=
                preactivation_gradient * call.inputs.iter().map(|input| input[index]).sum::<f32>();
            call.input_gradients
                .iter_mut()
                .flatten()
                .for_each(|input| input[index] = preactivation_gradient * weights[column]);
        }
        Ok(())
    }
}

/// A [`TanhLayer`] that first invokes a callback, with `true` in the backward pass and `false` in the forward pass.
pub(crate) struct CallbackLayer<F>(pub F);

impl<F: FnMut(bool) -> Result<()>> Layer for CallbackLayer<F> {
    fn width(&self, inputs: &[usize], parameters: &[usize]) -> Result<usize> {
        TanhLayer.width(inputs, parameters)
    }

    fn forward(&mut self, call: Forward<'_>) -> Result<()> {
        self.0(false).and_then(|()| TanhLayer.forward(call))
    }

    fn backward(&mut self, call: Backward<'_, '_>) -> Result<()> {
        self.0(true).and_then(|()| TanhLayer.backward(call))
    }
}

/// A [`TanhLayer`] that propagates no gradient to its inputs.
pub(crate) struct DetachedLayer;

impl Layer for DetachedLayer {
    fn width(&self, inputs: &[usize], parameters: &[usize]) -> Result<usize> {
        TanhLayer.width(inputs, parameters)
    }

    fn gives_gradient(&self, _: usize) -> bool {
        false
    }

    fn forward(&mut self, call: Forward<'_>) -> Result<()> {
        TanhLayer.forward(call)
    }

    fn backward(&mut self, call: Backward<'_, '_>) -> Result<()> {
        TanhLayer.backward(call)
    }
}

/// Fills `values` with numbers in `-1..=1` that are determined by `seed`.
pub(crate) fn fill_test_values(values: &mut [f32], seed: usize) {
    values.iter_mut().enumerate().for_each(|(index, value)| *value = ((index * 7 + seed * 13 + 1) as f32).sin());
}
