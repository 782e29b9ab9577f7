//! Continuing a run after divergence or after its end, and using its older checkpoints.

use serde_json::Value;

use crate::{TestDirectory, generate_ratings, get_test_score};

const SGD_RUN: &str = "ratings.csv --model mf --dim 4 --optimizer sgd --checkpoint saved";

fn create_directory() -> TestDirectory {
    TestDirectory::new().with_file("ratings.csv", generate_ratings(1500, 1.0))
}

#[track_caller]
fn assert_plausible_ratings(directory: &TestDirectory) {
    let output = directory.run_command("predict --checkpoint saved ratings.csv").unwrap();
    let ratings = Vec::from_iter(output.lines().map(|line| line.parse::<f32>().unwrap()));
    assert_eq!(ratings.len(), 1500);
    assert_eq!(ratings.into_iter().find(|rating| !(-2.0..8.0).contains(rating)), None);
}

#[test]
fn diverging_run_keeps_a_usable_checkpoint_and_continues_with_a_lower_lr() {
    for options in ["--epochs 4", "", "--epochs 4 --workers 2 --cache-rows 150"] {
        let (directory, run) = (create_directory(), format!("{SGD_RUN} --checkpoint-every 1 {options}"));
        let error = directory.expect_train_error(&format!("{run} --lr 0.04"));
        assert_plausible_ratings(&directory);
        assert!(error.contains("try a lower --lr") && error.contains("in saved remains at step"), "{error}");

        let output = directory.run_train(&format!("{} --lr 0.005 --json", run.replace("every 1", "every 50")));
        let messages = String::from_utf8(output.stderr).unwrap();
        assert!(output.status.success() && messages.contains("--lr changes from 0.04 to 0.005"), "{messages}");
        assert!(get_test_score(&serde_json::from_slice(&output.stdout).unwrap(), "rmse") < 1.0);
    }
}

#[test]
fn diverged_but_finite_result_does_not_replace_the_checkpoint() {
    // With one step per epoch, two epochs at a learning rate of 0.3 diverge without overflowing.
    let (directory, run) = (create_directory(), format!("{SGD_RUN} --batch 2000"));
    let report = directory.expect_train_report(&format!("{run} --epochs 1 --lr 0.0001"));
    let error = directory.expect_train_error(&format!("{run} --epochs 3 --lr 0.3"));
    assert!(error.contains("try a lower --lr: the RMSE on training rows is"), "{error}");
    assert_eq!(directory.inspect_checkpoint("saved")["digest"], report["digest"]);
    assert_plausible_ratings(&directory);
}

#[test]
fn lower_lr_continues_from_the_best_epoch_after_the_last_epochs_diverged() {
    for workers in [1, 2] {
        let directory = create_directory();
        let run = format!("ratings.csv --model mf --dim 4 --optimizer adam --workers {workers} --checkpoint saved");
        let get_last_loss =
            |report: &Value| report["training_loss"].as_array().unwrap().last().unwrap().as_f64().unwrap();
        let first_report = directory.expect_train_report(&format!("{run} --lr 0.03"));
        let epochs = first_report["epochs"].as_u64().unwrap() + 2;

        let diverged_report = directory.expect_train_report(&format!("{run} --epochs {epochs} --lr 3"));
        assert!(get_last_loss(&diverged_report) > 5.0, "{diverged_report}");
        assert_eq!(diverged_report["digest"], first_report["digest"]);

        let report = directory.expect_train_report(&format!("{run} --epochs {epochs} --lr 0.003"));
        assert_eq!(report["epochs"], epochs);
        assert!(get_last_loss(&report) < 1.5, "{report}");
    }
}

#[test]
fn result_that_diverged_only_on_validation_rows_is_not_saved() {
    // The tokens are rare and independent of the label, so large steps fit the training rows and no others.
    let format_token = |seed: u64| format!(",t{}", ((seed * seed * 2_654_435_761) >> 13) % 1000);
    let format_row = |row: u64| {
        format!("{}{}\n", row * row % 11 % 2, (row * 16..row * 16 + 16).map(format_token).collect::<String>())
    };
    let header = format!("label{}\n", (0..16).map(|column| format!(",c{column}")).collect::<String>());
    let directory = TestDirectory::new().with_file("rows.csv", header + &(0..2000).map(format_row).collect::<String>());
    let run = "rows.csv --model lr --optimizer adam --checkpoint saved";
    let error = directory.expect_train_error(&format!("{run} --lr 3"));
    assert!(error.contains("try a lower --lr: the log loss on validation rows is"), "{error}");
    directory.expect_train_report(&format!("{run} --lr 0.003"));
}

#[test]
fn more_epochs_continue_a_finished_run() {
    let (directory, run) = (create_directory(), "ratings.csv --model mf --dim 4 --optimizer adam");
    directory.expect_train_report(&format!("{run} --epochs 2 --checkpoint saved"));
    let report = directory.expect_train_report(&format!("{run} --epochs 3 --checkpoint saved"));
    let expected = directory.expect_train_report(&format!("{run} --epochs 3"));
    assert_eq!((&report["digest"], &report["training_loss"]), (&expected["digest"], &expected["training_loss"]));
    let error = directory.expect_train_error(&format!("{run} --epochs 2 --checkpoint saved"));
    assert!(error.contains("--epochs was 3 and is 2"), "{error}");
}

#[test]
fn epochs_continue_a_run_that_stopped_early() {
    let (directory, run) = (create_directory(), "ratings.csv --model mf --dim 4 --lr 0.5 --checkpoint saved");
    let first_report = directory.expect_train_report(run);
    let get_losses = |report: &Value| report["validation_loss"].as_array().unwrap().clone();
    for (added_epochs, options) in [(1, ""), (2, "--transport shm")] {
        let epochs = get_losses(&first_report).len() + added_epochs;
        let losses = get_losses(&directory.expect_train_report(&format!("{run} --epochs {epochs} {options}")));
        assert!(losses.len() == epochs && losses.starts_with(&get_losses(&first_report)), "{losses:?}");
    }
}

#[test]
fn predict_and_inspect_accept_every_retained_checkpoint() {
    let (directory, run) = (create_directory(), "ratings.csv --model mf --dim 4 --checkpoint saved");
    let mut expected = Vec::new();
    for epochs in 1..=4 {
        let report = directory.expect_train_report(&format!("{run} --epochs {epochs} --max-checkpoints 3"));
        expected.push((report["digest"].clone(), directory.run_command("predict --checkpoint saved ratings.csv")));
    }
    let newest = directory.inspect_checkpoint("saved");
    let paths = newest["other_checkpoints"].as_array().unwrap();
    assert_eq!(paths, &["saved/embersync-00000003", "saved/embersync-00000002"]);
    for (path, (digest, predictions)) in
        paths.iter().map(|path| path.as_str().unwrap()).zip([&expected[2], &expected[1]])
    {
        let report = directory.inspect_checkpoint(path);
        assert_eq!((&report["digest"], &report["run_id"]), (digest, &newest["run_id"]));
        assert_eq!(&directory.run_command(&format!("predict --checkpoint {path} ratings.csv")), predictions);
    }
    directory.expect_train_report(&format!("{run} --epochs 5"));
    assert_eq!(directory.inspect_checkpoint("saved")["other_checkpoints"].as_array().unwrap().len(), 1);
}
