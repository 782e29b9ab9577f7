//! Tests the default hyperparameters on public data sets, which are read from the directory `EMBERSYNC_DATA`.

use std::path::PathBuf;

use crate::{TestDirectory, get_test_score};

/// Trains on `training_file` with `options`, and returns `metric` on `test_file`.
fn train_and_evaluate(training_file: &str, test_file: &str, options: &str, metric: &str) -> f64 {
    let data_directory =
        PathBuf::from(std::env::var_os("EMBERSYNC_DATA").expect("EMBERSYNC_DATA should be the data set directory"));
    let read_file = |file| std::fs::read(data_directory.join(file)).expect(file);
    let directory =
        TestDirectory::new().with_file("training", read_file(training_file)).with_file("test", read_file(test_file));
    get_test_score(&directory.expect_train_report(&format!("training --test test {options}")), metric)
}

#[test]
#[ignore = "needs EMBERSYNC_DATA"]
fn lr_and_fm_reach_the_expected_auc_on_adult() {
    for options in ["--model lr", "--model fm", "--model lr --numeric 1,3,5,11-13", "--model fm --numeric 1,3,5,11-13"]
    {
        let options = format!("--label 15 --positive >50K --positive >50K. {options}");
        let auc = train_and_evaluate("adult/adult.data", "adult/adult.test", &options, "auc");
        assert!(auc >= 0.915, "{options}: {auc}");
    }
}

#[test]
#[ignore = "needs EMBERSYNC_DATA"]
fn lr_and_fm_reach_the_expected_auc_on_a9a() {
    for options in ["--model lr", "--model fm"] {
        let auc = train_and_evaluate("a9a/a9a", "a9a/a9a.t", options, "auc");
        assert!(auc >= 0.9, "{options}: {auc}");
    }
}

#[test]
#[ignore = "needs EMBERSYNC_DATA"]
fn mf_reaches_the_expected_rmse_on_movielens() {
    let rmse = train_and_evaluate("movielens-small/train.csv", "movielens-small/test.csv", "--model mf", "rmse");
    assert!(rmse <= 0.865, "{rmse}");
}

#[test]
#[ignore = "needs EMBERSYNC_DATA"]
fn mf_reaches_the_expected_ndcg_on_movielens() {
    let options = "--model mf --implicit";
    let ndcg = train_and_evaluate("movielens-small/train.csv", "movielens-small/test.csv", options, "ndcg_at_10");
    assert!(ndcg >= 0.27, "{ndcg}");
}

#[test]
#[ignore = "needs EMBERSYNC_DATA"]
fn deep_models_reach_the_expected_auc_on_adult() {
    for model in ["wide-deep", "deepfm", "wide-deep --batch-norm"] {
        let options = format!("--label 15 --positive >50K --positive >50K. --model {model}");
        let auc = train_and_evaluate("adult/adult.data", "adult/adult.test", &options, "auc");
        assert!(auc >= 0.915, "{options}: {auc}");
    }
}
