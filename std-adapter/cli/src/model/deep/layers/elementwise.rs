//! Element-wise layers, which have no parameters.

use embersync::network::{Backward, Forward, Layer};
use embersync::{Result, ensure};

use super::vector::add_elementwise;
use crate::model::objective::Objective;

/// The rectified linear unit: `max(x, 0)`.
pub(in crate::model::deep) struct Relu;

impl Layer for Relu {
    fn width(&self, inputs: &[usize], parameters: &[usize]) -> Result<usize> {
        ensure!(
            inputs.len() == 1 && parameters.is_empty(),
            Mismatch,
            "expected one input and no parameters, got {inputs:?} and {parameters:?}"
        );
        Ok(inputs[0])
    }

    fn forward(&mut self, call: Forward<'_>) -> Result<()> {
        // Unlike `f32::max`, this propagates NaN, so that divergence is detected.
        call.output.iter_mut().zip(call.inputs[0]).for_each(|(y, &x)| *y = if x < 0.0 { 0.0 } else { x });
        Ok(())
    }

    fn backward(&mut self, call: Backward<'_, '_>) -> Result<()> {
        if let Some(gradients) = &mut call.input_gradients[0] {
            for ((dx, &y), &dy) in gradients.iter_mut().zip(call.output).zip(call.output_gradient) {
                *dx = if y > 0.0 { dy } else { 0.0 };
            }
        }
        Ok(())
    }
}

/// The sum of all inputs.
pub(in crate::model::deep) struct Sum;

impl Layer for Sum {
    fn width(&self, inputs: &[usize], parameters: &[usize]) -> Result<usize> {
        let is_valid = !inputs.is_empty() && inputs.iter().all(|&width| width == inputs[0]) && parameters.is_empty();
        ensure!(
            is_valid,
            Mismatch,
            "expected inputs of equal width and no parameters, got {inputs:?} and {parameters:?}"
        );
        Ok(inputs[0])
    }

    fn forward(&mut self, call: Forward<'_>) -> Result<()> {
        call.output.fill(0.0);
        call.inputs.iter().for_each(|input| add_elementwise(call.output, input));
        Ok(())
    }

    fn backward(&mut self, call: Backward<'_, '_>) -> Result<()> {
        call.input_gradients.iter_mut().flatten().for_each(|gradient| gradient.copy_from_slice(call.output_gradient));
        Ok(())
    }
}

/// The loss of each row times `scale`. The inputs are the score and the label.
pub(in crate::model::deep) struct Loss {
    pub(in crate::model::deep) objective: Objective,
    pub(in crate::model::deep) scale: f32,
}

impl Layer for Loss {
    fn width(&self, inputs: &[usize], parameters: &[usize]) -> Result<usize> {
        ensure!(
            inputs == [1, 1] && parameters.is_empty(),
            Mismatch,
            "expected input widths [1, 1] and no parameters, got {inputs:?} and {parameters:?}"
        );
        Ok(1)
    }

    fn forward(&mut self, call: Forward<'_>) -> Result<()> {
        for ((loss, &score), &label) in call.output.iter_mut().zip(call.inputs[0]).zip(call.inputs[1]) {
            *loss = self.scale * self.objective.compute_loss(score, label) as f32;
        }
        Ok(())
    }

    fn backward(&mut self, call: Backward<'_, '_>) -> Result<()> {
        if let Some(gradients) = &mut call.input_gradients[0] {
            for (row, gradient) in gradients.iter_mut().enumerate() {
                let score_gradient = self.objective.compute_gradient(call.inputs[0][row], call.inputs[1][row]);
                *gradient = self.scale * score_gradient * call.output_gradient[row];
            }
        }
        Ok(())
    }
}
