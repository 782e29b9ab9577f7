//! Tests the determinism and the model quality of `train` on generated files.

use crate::{TestDirectory, generate_clicks, generate_ratings, get_test_score};

fn create_directory(row_count: u64) -> TestDirectory {
    TestDirectory::new().with_file("rows", generate_clicks(0..row_count).join("\n"))
}

#[test]
fn demo_report_states_that_the_data_is_generated() {
    let output = TestDirectory::new().run_train("--demo --epochs 1");
    let text = String::from_utf8(output.stdout).unwrap();
    assert!(output.status.success() && output.stderr.is_empty());
    for expected in ["a generated click log: 200,000 rows", "█", "AUC 0.7", "Digest"] {
        assert!(text.contains(expected), "expected {expected:?} in {text}");
    }
}

#[test]
fn servers_do_not_change_the_digest() {
    let directory = create_directory(1500).with_file("ratings", generate_ratings(1500, 1.0));
    for arguments in ["rows --model lr --epochs 2", "rows --model fm", "ratings --model mf --optimizer adam --epochs 2"]
    {
        for workers in [1, 3] {
            let get_digest = |servers| {
                directory.expect_train_report(&format!("{arguments} --workers {workers} --servers {servers}"))["digest"]
                    .clone()
            };
            let expected_digest = get_digest(1);
            assert_eq!(
                [get_digest(2), get_digest(5)],
                [expected_digest.clone(), expected_digest],
                "{arguments}, {workers} workers"
            );
        }
    }
    assert_ne!(
        directory.expect_train_report("rows --seed 1")["digest"],
        directory.expect_train_report("rows --seed 2")["digest"]
    );
}

#[test]
fn workers_with_empty_batches_stay_synchronized() {
    let directory = create_directory(100);
    let get_log_loss = |workers| {
        get_test_score(
            &directory.expect_train_report(&format!("rows --epochs 3 --batch 1000 --workers {workers}")),
            "log_loss",
        )
    };
    assert!((get_log_loss(1) - get_log_loss(5)).abs() < 1e-6);
}

#[test]
fn every_optimizer_converges_with_its_default_learning_rate() {
    let directory = create_directory(4000);
    for optimizer in ["sgd", "adagrad", "rowwise-adagrad", "adam", "lazy-adam", "ftrl"] {
        let auc =
            get_test_score(&directory.expect_train_report(&format!("rows --optimizer {optimizer} --epochs 3")), "auc");
        assert!(auc > 0.7, "{optimizer}: {auc}");
    }
}

#[test]
fn factors_learn_pairwise_interactions() {
    let directory = create_directory(10_000);
    let [lr_auc, fm_auc] = ["lr", "fm"]
        .map(|model| get_test_score(&directory.expect_train_report(&format!("rows --model {model}")), "auc"));
    assert!(fm_auc > lr_auc + 0.03, "fm AUC {fm_auc}, lr AUC {lr_auc}");
    for scale in [1.0, 100.0] {
        let rmse = get_test_score(
            &TestDirectory::new()
                .with_file("rows", generate_ratings(10_000, scale))
                .expect_train_report("rows --model mf"),
            "rmse",
        );
        assert!(rmse < 0.4 * scale, "{rmse} at scale {scale}");
    }
}

#[test]
fn best_epoch_selection_is_independent_of_the_test_file() {
    let directory = create_directory(1000)
        .with_file("a", generate_clicks(1000..3000).join("\n"))
        .with_file("b", "1,u1,a1,1\n0,u2,a2,2");
    let options = "rows --model fm --lr 2";
    let [a, b] = ["a", "b"].map(|test| directory.expect_train_report(&format!("{options} --test {test}")));
    assert_eq!(a["digest"], b["digest"]);
    let losses: Vec<f64> = serde_json::from_value(a["validation_loss"].clone()).unwrap();
    let best_epoch = a["best_epoch"].as_u64().unwrap() as usize;
    assert_eq!(losses.len(), best_epoch + 3);
    assert!(losses.iter().all(|&loss| loss >= losses[best_epoch - 1]));
    assert_eq!(a["rows"], 1000);
    assert_eq!(a["training_rows"].as_u64().unwrap() + a["validation_rows"].as_u64().unwrap(), 1000);
}

#[test]
fn sorting_by_label_does_not_change_the_auc() {
    let mut rows = generate_clicks(0..150_000);
    let get_auc = |rows: &[String]| {
        get_test_score(
            &TestDirectory::new().with_file("rows", rows.join("\n")).expect_train_report("rows --epochs 1"),
            "auc",
        )
    };
    let unsorted_auc = get_auc(&rows);
    rows.sort_by_key(|row| row.starts_with('1'));
    assert!((get_auc(&rows) - unsorted_auc).abs() < 0.01);
}

#[test]
fn unseen_ids_do_not_affect_scores() {
    let generate_unseen_rows =
        |prefix: &str| (0..50).map(|n| format!("{},{prefix}{n},{prefix}{n},{prefix}{n}\n", n % 2)).collect::<String>();
    let directory =
        create_directory(500).with_file("x", generate_unseen_rows("x")).with_file("y", generate_unseen_rows("y"));
    for epoch_option in ["--epochs 1", ""] {
        let [x, y] = ["x", "y"]
            .map(|test| directory.expect_train_report(&format!("rows --model fm --test {test} {epoch_option}")));
        assert_eq!((get_test_score(&x, "auc"), get_test_score(&x, "log_loss")), (0.5, get_test_score(&y, "log_loss")));
    }
}

#[test]
fn sgd_learns_factors_with_its_default_learning_rate() {
    let report = TestDirectory::new()
        .with_file("rows", generate_ratings(10_000, 1.0))
        .expect_train_report("rows --model mf --optimizer sgd --epochs 15");
    assert!(get_test_score(&report, "rmse") < 0.6, "{report}");
}
