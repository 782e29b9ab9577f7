//! Compares every optimizer with a dense `f64` implementation of its update rule.

use embersync::{Adam, Init, Job, Optimizer, Sgd};
use embersync_tests::optimizers::list_optimizers;
use embersync_tests::random::Random;

use crate::{list_key_space_specs, pull_rows_with_state, pull_weights, to_bits};

/// Applies step `t` to `row`, which has the layout of `pull_with_state`. `g` is `None` for an idle row.
fn apply_reference_step(optimizer: &Optimizer, t: i32, lr: f32, dim: usize, row: &mut [f64], g: Option<&[f64]>) {
    let moves_all_rows = matches!(optimizer, Optimizer::Sgd(_) | Optimizer::NesterovSgd(_) | Optimizer::Adam(_));
    let zeros = vec![0.0; dim];
    let Some(g) = g.or(moves_all_rows.then_some(&zeros)) else { return };
    let (lr_f64, (w, state)) = (f64::from(lr), row.split_at_mut(dim));
    if let Optimizer::RowwiseAdagrad(_) = optimizer {
        state[0] += g.iter().map(|g| g * g).sum::<f64>() / dim as f64;
    }
    for (column, &g) in g.iter().enumerate() {
        match *optimizer {
            Optimizer::Sgd(Sgd { momentum: 0.0 }) => w[column] -= lr_f64 * g,
            Optimizer::Sgd(sgd) => {
                state[column] = f64::from(sgd.momentum) * state[column] + g;
                w[column] -= lr_f64 * state[column];
            }
            Optimizer::NesterovSgd(sgd) => {
                state[column] = f64::from(sgd.momentum) * state[column] + g;
                w[column] -= lr_f64 * (g + f64::from(sgd.momentum) * state[column]);
            }
            Optimizer::Adagrad(adagrad) => {
                state[column] += g * g;
                w[column] -= lr_f64 * g / (state[column].sqrt() + f64::from(adagrad.eps));
            }
            Optimizer::RowwiseAdagrad(adagrad) => w[column] -= lr_f64 * g / (state[0].sqrt() + f64::from(adagrad.eps)),
            Optimizer::Adam(adam) | Optimizer::LazyAdam(adam) => {
                let (beta1, beta2) = (f64::from(adam.beta1), f64::from(adam.beta2));
                let (m, v) =
                    (beta1 * state[column] + (1.0 - beta1) * g, beta2 * state[dim + column] + (1.0 - beta2) * g * g);
                let sqrt_bias2 = (1.0 - beta2.powi(t)).sqrt();
                let n = if adam.nesterov { beta1 * m + (1.0 - beta1) * g } else { m };
                let e = f64::from(adam.eps) * if adam.eps_corrected { sqrt_bias2 } else { 1.0 };
                let a = lr_f64 * sqrt_bias2 / (1.0 - beta1.powi(t));
                w[column] = w[column] * f64::from(1.0 - lr * adam.weight_decay) - a * n / (v.sqrt() + e);
                (state[column], state[dim + column]) = (m, v);
            }
            Optimizer::Ftrl(_) if lr == 0.0 => {}
            Optimizer::Ftrl(ftrl) => {
                let (p, l1, old_accumulator) = (-f64::from(ftrl.lr_power), f64::from(ftrl.l1), state[column]);
                state[column] += g * g;
                state[dim + column] += g - (state[column].powf(p) - old_accumulator.powf(p)) / lr_f64 * w[column];
                let (z, denominator) = (state[dim + column], state[column].powf(p) / lr_f64 + 2.0 * f64::from(ftrl.l2));
                w[column] = if z.abs() > l1 { (z.signum() * l1 - z) / denominator } else { 0.0 };
            }
            Optimizer::Custom(_) => unreachable!(),
        }
    }
}

/// Trains rows that are updated often, rarely or never, under a learning rate with a warm-up, jumps and zeros, and
/// compares them with the reference at random steps.
fn compare_with_reference(optimizer: Optimizer, seed: u64, scale: f32, step_count: i32) {
    const ROW_COUNT: u64 = 24;
    let mut random = Random(seed);
    let dim = [1, 3, 5, 17, 21][random.next_below(5) as usize];
    let spec = list_key_space_specs(ROW_COUNT, dim)[seed as usize % 2].init(Init::Uniform { low: -0.01, high: 0.01 });
    let job = Job::builder().servers(1 + seed as usize % 3).local().unwrap();
    let table = job.table("items", spec.optimizer(optimizer, 0.0)).unwrap();
    let (all_ids, width) = (Vec::from_iter(0..ROW_COUNT), dim + table.state_len().unwrap());
    let mut expected: Vec<f64> = pull_rows_with_state(&table, &all_ids).into_iter().map(f64::from).collect();
    // Rounding errors are proportional to the sum of the absolute changes of a value.
    let mut total_changes: Vec<f64> = expected.iter().map(|value| value.abs()).collect();
    // FTRL's rule subtracts nearly equal square roots, which loses a digit in `f32`.
    let (relative_tolerance, absolute_tolerance) =
        if let Optimizer::Ftrl(_) = optimizer { (5e-4, 1e-5) } else { (2e-5, 1e-37) };
    let mut lr_factor = 1.0;
    for t in 1..=step_count {
        if random.next_below(40) == 0 {
            lr_factor = [0.0, 0.01, 0.3, 1.0, 4.0][random.next_below(5) as usize];
        }
        let lr = 0.01 * lr_factor * (t as f32 / 20.0).min(1.0);
        let id_count = random.next_below(3) as usize;
        let mut ids = random.sample_skewed_ids(id_count, ROW_COUNT - 1);
        ids.extend((t == 1 || t == step_count - 3).then_some(ROW_COUNT - 2));
        let gradients = random.sample_floats(ids.len() * dim, scale);
        table.set_lr(lr).unwrap();
        table.push(&ids, &gradients).unwrap();
        job.step().unwrap();
        for (id, (row, total_change)) in expected.chunks_mut(width).zip(total_changes.chunks_mut(width)).enumerate() {
            let iter_row_gradients =
                || ids.iter().zip(gradients.chunks(dim)).filter(|&(&other_id, _)| other_id == id as u64);
            let sum: Vec<f64> =
                (0..dim).map(|column| iter_row_gradients().map(|(_, g)| g[column]).sum::<f32>().into()).collect();
            let old_row = row.to_vec();
            apply_reference_step(&optimizer, t, lr, dim, row, iter_row_gradients().next().map(|_| &sum[..]));
            (0..width).for_each(|column| total_change[column] += (row[column] - old_row[column]).abs());
        }
        if t < 5 || t == step_count || random.next_below(25) == 0 {
            let rows = pull_rows_with_state(&table, &all_ids);
            for (index, ((&actual, reference), total_change)) in
                rows.iter().zip(&expected).zip(&total_changes).enumerate()
            {
                let (row, column) = (index / width, index % width);
                let max_error = relative_tolerance * total_change + absolute_tolerance;
                assert!(
                    (f64::from(actual) - reference).abs() <= max_error,
                    "{optimizer:?}, seed {seed}, scale={scale}, step {t}, row {row}, column {column}: \
                     {actual} != {reference}"
                );
            }
            let weights: Vec<f32> = rows.chunks(width).flat_map(|row| row[..dim].to_vec()).collect();
            assert_eq!(to_bits(&pull_weights(&table, &all_ids)), to_bits(&weights));
        }
    }
}

#[test]
fn every_optimizer_matches_the_reference() {
    for optimizer in list_optimizers() {
        (0..6).for_each(|seed| compare_with_reference(optimizer, seed, 0.5, 700));
    }
}

#[test]
fn adam_matches_the_reference_with_any_betas_and_gradients() {
    let betas =
        [(0.9, 0.999), (0.9, 0.95), (0.0, 0.999), (0.5, 0.0), (0.99, 0.9), (0.999, 0.9999), (0.9, 0.81), (0.95, 0.01)];
    let mut random = Random(1);
    for (beta1, beta2) in betas {
        for scale in [100.0, 1e-2, 1e-5, 1e-7, 1e-9, 1e-14] {
            let mut sample_bool = || random.next_below(2) == 0;
            let weight_decay = if sample_bool() { 0.2 } else { 0.0 };
            let eps = if sample_bool() { 1e-8 } else { 1e-12 };
            let adam = Adam { beta1, beta2, eps, weight_decay, nesterov: sample_bool(), eps_corrected: sample_bool() };
            compare_with_reference(adam.into(), random.next_u64() >> 8, scale, 1100);
        }
    }
}

#[test]
fn a_learning_rate_of_zero_changes_no_weight() {
    for optimizer in list_optimizers() {
        let (job, all_ids) = (Job::local().unwrap(), Vec::from_iter(0..8));
        let spec = list_key_space_specs(8, 5)[1].init(Init::Normal { mean: 0.0, std: 1.0 });
        let table = job.table("items", spec.optimizer(optimizer, 0.1)).unwrap();
        let (mut random, mut expected) = (Random(2), Vec::new());
        for t in 0..400 {
            if t == 10 {
                table.set_lr(0.0).unwrap();
                expected = pull_weights(&table, &all_ids);
            }
            table.push(&[if t < 10 { t % 5 } else { t % 2 * 6 }], &random.sample_floats(5, 1.0)).unwrap();
            job.step().unwrap();
        }
        assert_eq!(to_bits(&pull_weights(&table, &all_ids)), to_bits(&expected), "{optimizer:?}");
    }
}
