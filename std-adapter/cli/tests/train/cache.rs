//! Tests of `--cache-rows` and `--lookahead`.

use crate::{TestDirectory, generate_clicks, generate_ratings};

fn create_directory() -> TestDirectory {
    TestDirectory::new()
        .with_file("clicks", generate_clicks(0..1000).join("\n"))
        .with_file("ratings", generate_ratings(1000, 1.0))
}

#[test]
fn cache_does_not_change_the_digest_for_any_model_or_transport() {
    let directory = create_directory();
    let argument_sets = [
        "clicks --model lr --optimizer ftrl",
        "clicks --model fm --optimizer adam --epochs 2 --workers 3",
        "ratings --model mf --epochs 2 --workers 2",
        "clicks --model wide-deep --hidden 8 --epochs 2",
        "clicks --model deepfm --hidden 8 --batch-norm --workers 2",
    ];
    for arguments in argument_sets {
        let uncached = directory.expect_train_report(arguments);
        assert!(uncached["cache"].is_null());
        for cache_options in [
            "--cache-rows 120",
            "--lookahead 16 --transport tcp --servers 2",
            "--cache-rows 150 --lookahead 1 --transport shm",
        ] {
            let cached = directory.expect_train_report(&format!("{arguments} {cache_options}"));
            assert_eq!(
                (&cached["digest"], &cached["test"]),
                (&uncached["digest"], &uncached["test"]),
                "{arguments} {cache_options}"
            );
            assert!((0.1..1.0).contains(&cached["cache"]["hit_rate"].as_f64().unwrap()), "{arguments} {cache_options}");
        }
    }
}

#[test]
fn cached_and_uncached_runs_save_the_same_weights() {
    let (directory, arguments) =
        (create_directory(), "clicks --model fm --optimizer adam --workers 2 --checkpoint-every 5");
    let uncached = directory.expect_train_report(&format!("{arguments} --epochs 2 --checkpoint plain"));
    directory.expect_train_report(&format!("{arguments} --epochs 2 --checkpoint cached --cache-rows 120"));
    assert_eq!(
        directory.expect_train_report(&format!("{arguments} --epochs 2 --checkpoint cached"))["digest"],
        uncached["digest"]
    );
}

#[test]
fn report_shows_the_hit_rate_and_an_undersized_cache_reports_the_required_size() {
    let directory = create_directory();
    let text = String::from_utf8(directory.run_train("clicks --epochs 1 --cache-rows 2000").stdout).unwrap();
    assert!(text.lines().any(|line| line.starts_with("Cache     2,000 rows") && line.contains("% hits")), "{text}");
    let error = directory.expect_train_error("clicks --cache-rows 9");
    assert!(error.contains("needs a cache of") && error.contains("this one has 9"), "{error}");
    assert!(error.contains("try --cache-rows 192") && directory.run_train("clicks --cache-rows 192").status.success());
}
