//! Tests of `wide-deep` and `deepfm` on generated files.

use crate::{TestDirectory, generate_clicks, get_test_score};

const MODELS: [&str; 3] = ["--model wide-deep", "--model deepfm", "--model deepfm --batch-norm"];

fn create_directory(row_count: u64) -> TestDirectory {
    TestDirectory::new().with_file("rows", generate_clicks(0..row_count).join("\n"))
}

#[test]
fn devices_servers_transports_and_caches_do_not_change_the_digest() {
    let directory = create_directory(600);
    for (model, workers) in MODELS.into_iter().zip([1, 2, 3]) {
        let arguments = format!("rows {model} --hidden 12,8,4 --epochs 2 --workers {workers}");
        let expected_digest = directory.expect_train_report(&arguments)["digest"].clone();
        let deployments = [
            "--devices 2 --servers 1",
            "--devices 5 --servers 3",
            "--transport tcp --servers 2",
            "--transport shm --devices 2",
            "--cache-rows 450 --devices 2",
        ];
        for deployment in deployments {
            assert_eq!(
                directory.expect_train_report(&format!("{arguments} {deployment}"))["digest"],
                expected_digest,
                "{arguments} {deployment}"
            );
        }
    }
}

#[test]
fn hidden_layers_learn_interactions_and_the_best_epoch_is_selected() {
    let directory = create_directory(10_000);
    let lr_auc = get_test_score(&directory.expect_train_report("rows"), "auc");
    for model in MODELS {
        let report = directory.expect_train_report(&format!("rows {model}"));
        assert!(get_test_score(&report, "auc") > lr_auc + 0.02, "{model}: {report}, lr AUC {lr_auc}");
        assert!(report["best_epoch"].as_u64() < report["epochs"].as_u64());
    }
}

#[test]
fn variable_length_lines_are_pooled_into_fields() {
    let generate_lines = |has_fields: bool| {
        let format_line = |(row, cells): (usize, &String)| {
            let cells: Vec<_> = cells.split(',').collect();
            let ids = [cells[1][1..].parse().unwrap(), 100 + cells[2][1..].parse::<u32>().unwrap(), 200];
            let format_entry = |(field, id)| if has_fields { format!(" {field}:{id}:1") } else { format!(" {id}:1") };
            let entries: String =
                ids.iter().enumerate().take([0, 2, 3, 2, 3, 2, 2, 2][row % 8]).map(format_entry).collect();
            format!("{}{entries}\n", cells[0])
        };
        generate_clicks(0..3000).iter().enumerate().skip(1).map(format_line).collect::<String>()
    };
    let directory =
        TestDirectory::new().with_file("libsvm", generate_lines(false)).with_file("libffm", generate_lines(true));
    for arguments in ["libsvm --model wide-deep", "libffm --model deepfm"] {
        let auc = get_test_score(&directory.expect_train_report(&format!("{arguments} --epochs 4")), "auc");
        assert!(auc > 0.68, "{arguments}: {auc}");
    }
}

#[test]
fn workers_without_rows_share_the_batch_statistics() {
    let directory = create_directory(100);
    let get_log_loss = |workers| {
        let arguments = format!("rows --model wide-deep --batch-norm --epochs 3 --batch 1000 --workers {workers}");
        get_test_score(&directory.expect_train_report(&arguments), "log_loss")
    };
    assert!((get_log_loss(1) - get_log_loss(5)).abs() < 1e-5);
}

#[test]
fn unseen_ids_do_not_affect_scores() {
    let unseen_rows: String = (0..50).map(|n| format!("{},x{n},x{n},x{n}\n", n % 2)).collect();
    let report = create_directory(300)
        .with_file("unseen", unseen_rows)
        .expect_train_report("rows --model deepfm --batch-norm --epochs 1 --test unseen");
    assert_eq!(get_test_score(&report, "auc"), 0.5);
}

#[test]
fn invalid_options_and_divergence_report_their_cause() {
    let directory = create_directory(300);
    for (options, expected) in [
        ("--hidden 8", "--hidden requires --model wide-deep or deepfm"),
        ("--model fm --devices 2", "--devices requires"),
        ("--model deepfm --hidden 8,0", "0 is not in 1..=4096"),
        ("--model deepfm --devices 0", "0 is not in 1..=64"),
        ("--model deepfm --batch-norm --batch 1", "at least 2"),
        ("--model deepfm --batch-norm --workers 3 --devices 2 --lr 1e30", "try a lower --lr"),
    ] {
        let message = directory.expect_train_error(&format!("rows {options}"));
        assert!(message.contains(expected), "{options}: {message}");
    }
}
