//! Compares the optimizers with results recorded from PyTorch, MindSpore and TensorFlow.

use embersync::cuda::Device;
use embersync::{Adagrad, Adam, Ftrl, Job, LazyAdam, Optimizer, Sgd};
use serde_json::Value;

use crate::{list_key_space_specs, pull_weights};

fn parse_rows(rows: &Value) -> Vec<f32> {
    serde_json::from_value::<Vec<Vec<f32>>>(rows.clone()).unwrap().concat()
}

fn parse_optimizer(case: &Value) -> Optimizer {
    let get_number = |name: &str| case[name].as_f64().unwrap_or(0.0) as f32;
    let adam = Adam {
        beta1: get_number("beta1"),
        beta2: get_number("beta2"),
        eps: get_number("eps"),
        weight_decay: get_number("weight_decay"),
        nesterov: case["nesterov"] == true,
        eps_corrected: case["eps_corrected"] == true,
    };
    let initial_accumulator = get_number("initial_accumulator");
    match case["kind"].as_str().unwrap() {
        "Sgd" => Sgd { momentum: get_number("momentum") }.into(),
        "Adagrad" => Adagrad { eps: get_number("eps"), initial_accumulator }.into(),
        "Adam" => adam.into(),
        "LazyAdam" => LazyAdam(adam).into(),
        "Ftrl" => {
            Ftrl { l1: get_number("l1"), l2: get_number("l2"), lr_power: get_number("lr_power"), initial_accumulator }
                .into()
        }
        other => panic!("unknown optimizer {other}"),
    }
}

#[test]
fn every_recorded_case_matches() {
    check_recorded_cases(None);
}

#[test]
fn every_recorded_case_matches_with_the_gpu_kernels() {
    check_recorded_cases(Some(&Device::emulate(1 << 24)));
}

fn check_recorded_cases(device: Option<&Device>) {
    let files = [
        include_str!("../../vectors/torch.json"),
        include_str!("../../vectors/mindspore.json"),
        include_str!("../../vectors/tensorflow.json"),
    ];
    let (all_ids, mut comparison_count, mut max_difference) = (Vec::from_iter(0..12), 0, 0f32);
    for file in files.map(|text| serde_json::from_str::<Value>(text).unwrap()) {
        for case in file["cases"].as_array().unwrap() {
            for spec in list_key_space_specs(12, 5) {
                let job = Job::builder().servers(2).local().unwrap();
                job.set_table_device("items", device).unwrap();
                let table = job.table("items", spec).unwrap();
                table.assign(&all_ids, &parse_rows(&file["initial"])).unwrap();
                table.set_optimizer(parse_optimizer(&case["optimizer"]), 0.0).unwrap();
                for (step, t) in file["steps"].as_array().unwrap().iter().zip(1..) {
                    let ids: Vec<u64> = serde_json::from_value(step["ids"].clone()).unwrap();
                    table.set_lr(step["lr"].as_f64().unwrap() as f32).unwrap();
                    table.push(&ids, &parse_rows(&step["grads"])).unwrap();
                    job.step().unwrap();
                    let Some(expected) = case["after"].get(t.to_string()) else { continue };
                    for (actual, recorded) in pull_weights(&table, &all_ids).into_iter().zip(parse_rows(expected)) {
                        assert!(
                            (actual - recorded).abs() <= 1e-5,
                            "{} in step {t}: {actual} != {recorded}",
                            case["optimizer"]
                        );
                        max_difference = max_difference.max((actual - recorded).abs());
                    }
                    comparison_count += 1;
                }
            }
        }
    }
    println!("largest difference: {max_difference:e}");
    assert_eq!(comparison_count, 14 * 2 * 4);
}

#[test]
fn mindspores_published_steps_match() {
    let ftrl = Optimizer::from(Ftrl::default());
    // Rows pushed once, twice, once with 0.1, and not at all.
    let cases = [
        (Adam::default().into(), 0.001, [Some(0.999684), Some(0.999653), Some(0.9997121), Some(0.9997153)]),
        (LazyAdam::default().into(), 0.001, [Some(0.999684), Some(0.999653), Some(0.9997121), Some(1.0)]),
        (ftrl, 0.001, [Some(0.291479), Some(0.551445), None, Some(1.0)]),
        (ftrl, 0.01, [None, None, Some(-0.00598256), Some(1.0)]),
    ];
    for (optimizer, lr, expected) in cases {
        for spec in list_key_space_specs(4, 1) {
            let job = Job::local().unwrap();
            let table = job.table("items", spec.optimizer(optimizer, lr)).unwrap();
            table.assign_with_state(&[0, 1, 2, 3], &[1.0; 12]).unwrap();
            table.push(&[0, 1, 1, 2], &[1.0, 1.0, 1.0, 0.1]).unwrap();
            job.step().unwrap();
            for (actual, recorded) in pull_weights(&table, &[0, 1, 2, 3]).into_iter().zip(expected) {
                assert!(
                    recorded.is_none_or(|recorded: f32| (actual - recorded).abs() <= 1e-6),
                    "{optimizer:?}: {actual} != {recorded:?}"
                );
            }
        }
    }
}
