//! Tests of `--min-count`, `--ttl-steps` and `--max-rows`.

use crate::{TestDirectory, generate_clicks};

/// The `serial` column makes one id for each row, and `user` and `ad` make 50 in all.
const ARGUMENTS: &str = "clicks --model fm --categorical 4 --holdout 0 --batch 50";

fn create_directory() -> TestDirectory {
    TestDirectory::new().with_file("clicks", generate_clicks(0..1000).join("\n"))
}

#[test]
fn each_flag_bounds_the_rows_on_any_number_of_servers() {
    let directory = create_directory();
    for (index, (flag, expected_rows)) in
        [("", 1050..=1050), ("--min-count 2", 50..=50), ("--ttl-steps 4", 240..=250), ("--max-rows 300", 350..=400)]
            .into_iter()
            .enumerate()
    {
        let arguments = format!("{ARGUMENTS} --epochs 1 {flag}");
        let report = directory.expect_train_report(&format!("{arguments} --checkpoint saved{index}"));
        assert_eq!(directory.expect_train_report(&format!("{arguments} --servers 3"))["digest"], report["digest"]);
        let checkpoint = directory.inspect_checkpoint(&format!("saved{index}"));
        let factors = checkpoint["tables"].as_array().unwrap().iter().find(|table| table["name"] == "factors").unwrap();
        assert!(expected_rows.contains(&factors["rows"].as_u64().unwrap()), "{flag}: {factors}");
    }
}

#[test]
fn a_continued_run_keeps_its_counts_and_needs_the_same_flags() {
    let (directory, arguments) = (create_directory(), format!("{ARGUMENTS} --min-count 2 --ttl-steps 25"));
    let expected = directory.expect_train_report(&format!("{arguments} --epochs 2"));
    directory.expect_train_report(&format!("{arguments} --epochs 1 --checkpoint saved"));
    let error = directory.expect_train_error(&format!("{ARGUMENTS} --min-count 2 --epochs 2 --checkpoint saved"));
    assert!(error.contains("--ttl-steps was 25 and is not set"), "{error}");
    let continued =
        directory.expect_train_report(&format!("{arguments} --epochs 2 --checkpoint saved --cache-rows 200"));
    assert_eq!(continued["digest"], expected["digest"]);
    let error = directory.expect_train_error("clicks --max-rows 9 --cache-rows 200");
    assert!(error.contains("--max-rows") && error.contains("cannot be used with"), "{error}");
}

#[test]
fn the_best_model_has_no_row_that_expired_before_its_epoch() {
    // The 4 users determine the label, so later epochs are better, and each row has an id of its own.
    let lines = Vec::from_iter((0..200).map(|row| format!("{},u{},s{row}", row % 2, row % 4)));
    let directory = TestDirectory::new().with_file("clicks", lines.join("\n"));
    let arguments = "clicks --model fm --holdout 0 --batch 20 --ttl-steps 2 --workers 2 --checkpoint saved";
    assert!(directory.expect_train_report(arguments)["best_epoch"].as_u64().unwrap() > 1);
    let checkpoint = directory.inspect_checkpoint("saved");
    let tables = checkpoint["tables"].as_array().unwrap();
    let best_factors = tables.iter().find(|table| table["name"] == "best.factors").unwrap();
    assert!((5..=44).contains(&best_factors["rows"].as_u64().unwrap()), "{best_factors}");
}
