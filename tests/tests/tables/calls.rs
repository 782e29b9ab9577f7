//! The results and errors of a single worker's calls.

use embersync::{
    Adam, Bags, CustomOptimizer, ErrorKind, Init, Job, Limits, Optimizer, Pooling, Result, Sgd, TableSpec,
};

use crate::{list_key_space_specs, pull_rows_with_state, pull_weights, to_bits};

#[track_caller]
pub(crate) fn assert_error<T>(result: Result<T>, kind: ErrorKind, expected_text: &str) {
    let error = result.err().expect("the call succeeded");
    assert!(error.kind() == kind && error.message().contains(expected_text), "{error:?}");
}

#[test]
fn initial_values_match_recorded_bits_and_their_distribution() {
    let job = Job::local().unwrap();
    let declare_table = |name, init| job.table(name, TableSpec::hashed(50).init(init).seed(7)).unwrap();
    let normal = declare_table("normal", Init::Normal { mean: 1.0, std: 2.0 });
    let uniform = declare_table("uniform", Init::Uniform { low: -1.0, high: 3.0 });
    assert_eq!(pull_weights(&normal, &[u64::MAX])[..3], [-3.5049706, -0.024564862, 0.724223]);
    assert_eq!(to_bits(&pull_weights(&uniform, &[0])[..3]), [1034794912, 1059138044, 1064150620]);

    let ids = Vec::from_iter(0..10_000);
    let compute_fraction_below = |values: &[f32], threshold: f32| {
        values.iter().filter(|&&value| value < threshold).count() as f64 / values.len() as f64
    };
    let values = pull_weights(&normal, &ids);
    for (deviations, expected_fraction) in
        [(-3.5, 0.000233), (-2.0, 0.02275), (0.0, 0.5), (1.0, 0.841345), (3.0, 0.99865f64)]
    {
        let tolerance = 4.0 * (expected_fraction * (1.0 - expected_fraction) / 5e5).sqrt();
        assert!(
            (compute_fraction_below(&values, 1.0 + 2.0 * deviations) - expected_fraction).abs() < tolerance,
            "{deviations}"
        );
    }
    for lag in [1, 50] {
        let covariance: f32 = values.iter().zip(&values[lag..]).map(|(a, b)| (a - 1.0) * (b - 1.0) / 4.0).sum();
        assert!(covariance.abs() / 5e5 < 0.006, "{lag}");
    }
    let values = pull_weights(&uniform, &ids);
    assert!(
        compute_fraction_below(&values, -1.0) == 0.0
            && (compute_fraction_below(&values, 0.0) - 0.25).abs() < 0.003
            && compute_fraction_below(&values, 3.0) == 1.0
    );
    assert_eq!(normal.len().unwrap(), 0);
}

#[test]
fn bags_pool_rows_and_distribute_gradients() {
    for servers in [1, 2] {
        let job = Job::builder().servers(servers).local().unwrap();
        let table = job.table("t", TableSpec::ranged(4, 2).optimizer(Sgd::default(), 1.0)).unwrap();
        table.assign(&[0, 1, 2], &[1.0, 2.0, 10.0, 20.0, 100.0, 200.0]).unwrap();
        let (ids, offsets, mut pooled) = ([0, 1, 2, 0, 1], [0, 4, 4, 5], [9.0; 6]);
        let create_bags = |weights, pooling| Bags { offsets: &offsets, weights, pooling };
        table.pull_bags(&ids, create_bags(None, Pooling::Mean), &mut pooled).unwrap();
        assert_eq!(pooled, [28.0, 56.0, 0.0, 0.0, 10.0, 20.0]);
        let weighted = create_bags(Some(&[1.0, 2.0, 0.5, 3.0, -1.0]), Pooling::Sum);
        table.pull_bags(&ids, weighted, &mut pooled).unwrap();
        assert_eq!(pooled, [74.0, 148.0, 0.0, 0.0, -10.0, -20.0]);
        table.push_bags(&ids, weighted, &[1.0, 0.0, 7.0, 7.0, 1.0, 0.0]).unwrap();
        table.push_bags(&ids, create_bags(None, Pooling::Mean), &[0.0, 4.0, 7.0, 7.0, 0.0, 4.0]).unwrap();
        job.step().unwrap();
        assert_eq!(pull_weights(&table, &[0, 1, 2, 3]), [-3.0, 0.0, 9.0, 15.0, 99.5, 199.0, 0.0, 0.0]);
    }
}

#[test]
fn a_joint_pull_with_equal_ids_matches_separate_pulls() {
    for servers in [1, 2, 5] {
        let job = Job::builder().servers(servers).local().unwrap();
        let init = Init::Normal { mean: 0.0, std: 1.0 };
        let [ranged, hashed] = list_key_space_specs(1000, 1).map(|spec| spec.init(init).optimizer(Sgd::default(), 1.0));
        let specs = [("a", hashed), ("b", hashed), ("c", ranged), ("d", ranged), ("e", ranged)];
        let tables = specs.map(|(name, spec)| job.table(name, spec).unwrap());
        for ids in [[7, 999, 7, 300], [300, 1, 2, 300], [300, 1, 2, 300]] {
            let mut rows = [[f32::NAN; 4]; 5];
            let mut pulls = Vec::from_iter(tables.iter().zip(&mut rows).map(|(table, rows)| table.rows(&ids, rows)));
            job.pull(&mut pulls).unwrap();
            drop(pulls);
            tables.iter().for_each(|table| table.push(&ids, &[1.0; 4]).unwrap());
            job.step().unwrap();
            for (table, previous_rows) in tables.iter().zip(rows) {
                let count_occurrences = |id| ids.iter().filter(|&&other| other == id).count() as f32;
                let expected = [3, 2, 1, 0].map(|index| previous_rows[index] - count_occurrences(ids[index]));
                assert_eq!(pull_weights(table, &[3, 2, 1, 0].map(|index| ids[index])), expected);
            }
        }
    }
}

#[test]
fn a_rejected_call_stages_nothing_and_leaves_the_job_usable() {
    for has_earlier_push in [false, true] {
        let job = Job::builder().servers(2).limits(Limits { quota: 48, ..Limits::DEFAULT }).local().unwrap();
        let table = job.table("t", TableSpec::ranged(20, 2).optimizer(Sgd::default(), 1.0)).unwrap();
        if has_earlier_push {
            table.push(&[1], &[1.0, 1.0]).unwrap();
        }
        assert_error(table.push(&[1, 20], &[1.0; 4]), ErrorKind::OutOfRange, "id 20");
        assert_error(table.pull(&[20], &mut [0.0; 2]), ErrorKind::OutOfRange, "id 20");
        assert_error(table.push(&[1, 2], &[1.0; 3]), ErrorKind::Invalid, "2 rows of 2 floats");
        assert_error(table.push(&[1, 2], &[1.0, 1.0, 1.0, f32::NAN]), ErrorKind::NotFinite, "row 1");
        assert_error(table.push(&[2, 1, 1], &[1.0, 1.0, 1.0, 1.0, 2e19, 1.0]), ErrorKind::NotFinite, "too large");
        assert_error(table.push(&[1, 0, 2, 4, 6], &[1.0; 10]), ErrorKind::Full, "quota is 48");
        assert_error(table.assign(&[1], &[f32::INFINITY, 0.0]), ErrorKind::NotFinite, "assigned");
        assert_error(table.set_lr(-1.0), ErrorKind::Invalid, "learning rate");
        for offsets in [&[][..], &[1, 2], &[0, 1], &[0, 3, 2]] {
            let bags = Bags { offsets, weights: None, pooling: Pooling::Sum };
            assert_error(table.push_bags(&[1, 2], bags, &[1.0; 4]), ErrorKind::Invalid, "offsets");
        }
        table.push(&[2, 1], &[5.0; 4]).unwrap();
        job.step().unwrap();
        let expected_weight = if has_earlier_push { -6.0 } else { -5.0 };
        assert_eq!(pull_weights(&table, &[0, 1, 2]), [0.0, 0.0, expected_weight, expected_weight, -5.0, -5.0]);
        assert_eq!((table.len().unwrap(), table.steps().unwrap()), (2, 1));
        job.finish().unwrap();
        assert_error(table.push(&[], &[]), ErrorKind::Closed, "finished");
    }
}

#[test]
fn a_push_keeps_its_ids_across_later_pulls() {
    let job = Job::local().unwrap();
    let table = job.table("t", TableSpec::hashed(1).optimizer(Sgd::default(), 1.0)).unwrap();
    let ids = [0, 1 << 32, 1 << 63, u64::MAX];
    pull_weights(&table, &ids);
    table.push(&ids, &[1.0, 2.0, 3.0, 4.0]).unwrap();
    pull_weights(&table, &[5, 6, 7, 8]);
    job.step().unwrap();
    pull_weights(&table, &ids);
    table.digest().unwrap();
    table.push(&ids, &[1.0; 4]).unwrap();
    job.step().unwrap();
    assert_eq!((pull_weights(&table, &ids), table.len().unwrap()), (vec![-2.0, -3.0, -4.0, -5.0], 4));
}

#[test]
fn a_repeated_declaration_joins_the_table_or_names_the_mismatch() {
    let (job, other) = (Job::local().unwrap(), Job::local().unwrap());
    let table = job.table("t", TableSpec::hashed(2)).unwrap();
    table.assign(&[3], &[1.0, 2.0]).unwrap();
    assert_error(table.push(&[3], &[1.0, 1.0]), ErrorKind::Invalid, "no optimizer");
    let redeclared = job.table("t", TableSpec::hashed(2).optimizer(Adam::default(), 0.1)).unwrap();
    assert_eq!(pull_rows_with_state(&redeclared, &[3]), [1.0, 2.0, 0.0, 0.0, 0.0, 0.0]);
    assert_error(job.table("t", TableSpec::hashed(3)), ErrorKind::Mismatch, "width");
    assert_error(table.set_optimizer(Sgd::default(), 0.1), ErrorKind::Mismatch, "optimizer");
    assert_error(job.table("u", TableSpec::hashed(0)), ErrorKind::Invalid, "not 0");
    assert_error(job.table("u", TableSpec::ranged(u64::MAX, 1)), ErrorKind::Full, "add servers");
    assert_error(job.open_table("u"), ErrorKind::Invalid, "no table u");
    other.table("t", TableSpec::hashed(2)).unwrap();
    assert_error(other.pull(&mut [table.rows(&[3], &mut [0.0; 2])]), ErrorKind::Invalid, "another worker");
    job.finish().unwrap();
}

#[test]
fn assigning_weights_keeps_the_current_optimizer_state() {
    for spec in list_key_space_specs(4, 1) {
        let job = Job::local().unwrap();
        let table = job.table("t", spec.optimizer(Sgd { momentum: 0.5 }, 1.0)).unwrap();
        for ids in [&[1][..], &[], &[]] {
            table.push(ids, &[8.0][..ids.len()]).unwrap();
            job.step().unwrap();
        }
        assert_eq!(pull_rows_with_state(&table, &[1]), [-14.0, 2.0]);
        table.assign(&[1, 1], &[50.0, 100.0]).unwrap();
        job.step().unwrap();
        table.push(&[], &[]).unwrap();
        job.step().unwrap();
        assert_eq!(pull_rows_with_state(&table, &[1]), [99.0, 1.0]);
    }
}

#[test]
fn a_result_that_is_not_finite_fails_every_later_call() {
    let job = Job::builder().servers(2).local().unwrap();
    let table = job.table("t", TableSpec::hashed(1).optimizer(Sgd::default(), 1e30)).unwrap();
    table.push(&[9], &[1e18]).unwrap();
    for result in [job.step(), table.pull(&[1], &mut [0.0]), table.push(&[], &[]), job.finish()] {
        assert_error(result, ErrorKind::NotFinite, "row 9 of table t");
    }
}

#[test]
fn a_custom_optimizer_runs_with_its_own_state() {
    struct StepCountingOptimizer;
    impl CustomOptimizer for StepCountingOptimizer {
        fn code(&self) -> u32 {
            7
        }
        fn state_len(&self, _: usize) -> usize {
            1
        }
        fn init_state(&self, state: &mut [f32]) {
            state[0] = 100.0;
        }
        fn update(&self, step: u64, lr: f32, weights: &mut [f32], state: &mut [f32], gradient: &[f32]) {
            weights[0] -= lr * gradient[0].signum();
            state[0] += step as f32;
        }
    }
    let job = Job::builder().custom_optimizers(&[&StepCountingOptimizer]).local().unwrap();
    let create_spec = |code| TableSpec::hashed(1).optimizer(Optimizer::Custom(code), 0.5);
    assert_error(job.table("t", create_spec(8)), ErrorKind::Invalid, "no custom optimizer 8");
    let table = job.table("t", create_spec(7)).unwrap();
    for _ in 0..2 {
        table.push(&[1], &[30.0]).unwrap();
        job.step().unwrap();
    }
    assert_eq!(pull_rows_with_state(&table, &[1, 2]), [-1.0, 103.0, 0.0, 100.0]);
}
