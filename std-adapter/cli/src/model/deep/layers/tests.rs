//! Compares the gradients of every layer with finite differences.

use embersync::network::{Layer, Network, Phase};

use super::*;
use crate::model::objective::Objective;

const ROW_COUNT: usize = 5;
const EPSILON: f32 = 4e-3;

/// Fills `values` with numbers of magnitude at least 0.1, because `Relu` is not differentiable at zero.
fn fill_test_values(values: &mut [f32], seed: usize) {
    for (index, value) in values.iter_mut().enumerate() {
        let sine = ((index * index * 3 + seed * 11 + 1) as f32).sin();
        *value = sine + 0.1 * sine.signum();
    }
}

/// Checks the gradient of every input and parameter except `excluded_name`.
fn check_gradients(
    layer: impl Layer + Send + 'static,
    input_widths: &[usize],
    parameter_lens: &[usize],
    excluded_name: &str,
) {
    let (inputs, parameters) = (&["x", "y"][..input_widths.len()], &["u", "v"][..parameter_lens.len()]);
    let mut builder = Network::builder(1).layer("layer", 0, inputs, parameters, layer);
    builder = inputs.iter().zip(input_widths).fold(builder, |builder, (name, &width)| builder.embedding(name, width));
    builder = parameters.iter().zip(parameter_lens).fold(builder, |builder, (name, &len)| builder.parameter(name, len));
    let mut network = builder.start().unwrap();
    network.set_rows(ROW_COUNT).unwrap();
    network.sources_mut().unwrap().enumerate().for_each(|(seed, values)| fill_test_values(values, seed));
    if excluded_name == "y" {
        network.values_mut("y").unwrap().iter_mut().for_each(|label| *label = f32::from(*label > 0.0));
    }
    fill_test_values(network.output_gradient_mut("layer").unwrap(), 9);
    let weights = network.output_gradient_mut("layer").unwrap().to_vec();

    let mut gradients = Vec::new();
    let record_gradient = |update: embersync::network::Update<'_>| {
        gradients.extend((update.name != excluded_name).then(|| (update.name.to_owned(), update.gradient.to_vec())));
        Ok(())
    };
    network.forward_backward(record_gradient).unwrap();
    assert_eq!(gradients.len() + usize::from(!excluded_name.is_empty()), input_widths.len() + parameter_lens.len());
    for (name, gradient) in gradients {
        for (index, &actual) in gradient.iter().enumerate() {
            let value = network.values(&name).unwrap()[index];
            let [upper_loss, lower_loss, _] = [EPSILON, -EPSILON, 0.0].map(|delta| {
                network.values_mut(&name).unwrap()[index] = value + delta;
                network.forward(Phase::Training).unwrap();
                let output = network.values("layer").unwrap();
                output.iter().zip(&weights).map(|(&y, &weight)| f64::from(y) * f64::from(weight)).sum::<f64>()
            });
            let expected = (upper_loss - lower_loss) as f32 / (2.0 * EPSILON);
            assert!(
                (expected - actual).abs() < 1e-3 * expected.abs().max(1.0),
                "{name}[{index}]: expected {expected}, got {actual}"
            );
        }
    }
}

#[test]
fn dense_gradients_match_finite_differences() {
    check_gradients(Dense { input_width: 3, output_width: 4, has_bias: true }, &[3], &[12, 4], "");
    check_gradients(Dense { input_width: 17, output_width: 1, has_bias: false }, &[17], &[17], "");
}

#[test]
fn relu_gradients_match_finite_differences() {
    check_gradients(Relu, &[3], &[], "");
}

#[test]
fn sum_gradients_match_finite_differences() {
    check_gradients(Sum, &[2, 2], &[], "");
}

#[test]
fn loss_gradients_match_finite_differences() {
    check_gradients(Loss { objective: Objective::Logistic { base_log_odds: -1.0 }, scale: 3.0 }, &[1, 1], &[], "y");
}

#[test]
fn interactions_gradients_match_finite_differences() {
    check_gradients(Interactions::new(4, 3, 0.0), &[12], &[], "");
}

#[test]
fn batch_norm_gradients_match_finite_differences() {
    check_gradients(BatchNorm::new(3, None), &[3], &[6, 9], "v");
}
