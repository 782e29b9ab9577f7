//! `embersync predict`.

use crate::{TestDirectory, generate_clicks, generate_ratings, get_test_score};

/// Every model, with the file that it trains on.
pub(crate) const MODELS: [&str; 5] = [
    "clicks.csv --model lr",
    "clicks.csv --model fm --optimizer adam",
    "ratings.csv --model mf --dim 4 --epochs 6",
    "clicks.csv --model wide-deep --hidden 8",
    "clicks.csv --model deepfm --hidden 8,4 --batch-norm",
];

impl TestDirectory {
    #[track_caller]
    fn run_predict(&self, content: &str, options: &str) -> Result<String, String> {
        std::fs::write(self.0.path().join("rows.txt"), content).unwrap();
        self.run_command(&format!("predict --checkpoint saved rows.txt {options}"))
    }
}

/// Joins the cells at the indices `columns` of each of `lines` with `delimiter`.
fn select_columns(lines: &[String], columns: &[usize], delimiter: &str) -> String {
    let select_cells = |line: &String| {
        let cells = Vec::from_iter(line.split(','));
        Vec::from_iter(columns.iter().map(|&column| cells[column])).join(delimiter) + "\n"
    };
    lines.iter().map(select_cells).collect()
}

fn train_model(content: &str, options: &str) -> TestDirectory {
    let directory = TestDirectory::new().with_file("train.txt", content);
    directory.expect_train_report(&format!("train.txt {options} --epochs 2 --checkpoint saved"));
    directory
}

#[test]
fn predictions_reproduce_the_reported_test_score() {
    for model in MODELS {
        let is_rating = model.contains("ratings");
        let lines = if is_rating {
            generate_ratings(9000, 1.0).lines().map(String::from).collect()
        } else {
            generate_clicks(0..9000)
        };
        let (training, test) = (lines[..3000].join("\n"), lines[3000..].join("\n"));
        let directory =
            TestDirectory::new().with_file(model.split(' ').next().unwrap(), training).with_file("test.csv", &test);
        let report = directory.expect_train_report(&format!("{model} --test test.csv --workers 2 --checkpoint saved"));
        let output = directory.run_predict(&test, if is_rating { "--keep 3" } else { "--keep 1" }).unwrap();
        let parse_line =
            |line: &str| line.split_once(',').map(|(label, value)| (label.parse().unwrap(), value.parse().unwrap()));
        let pairs: Vec<(f64, f64)> = output.lines().filter_map(parse_line).collect();
        assert_eq!(pairs.len(), 6000);
        let compute_mean = |loss: fn(&(f64, f64)) -> f64| pairs.iter().map(loss).sum::<f64>() / 6000.0;
        if is_rating {
            assert!(
                (compute_mean(|(label, value)| (label - value).powi(2)).sqrt() - get_test_score(&report, "rmse")).abs()
                    < 1e-6
            );
            continue;
        }
        assert!(report["best_epoch"].as_u64() < report["epochs"].as_u64());
        let log_loss = compute_mean(|(label, value)| -(1.0 - label - value).abs().ln());
        assert!((log_loss - get_test_score(&report, "log_loss")).abs() < 1e-6, "{model}");
        let (positive, negative): (Vec<_>, Vec<_>) =
            pairs.iter().partition::<Vec<&(f64, f64)>, _>(|pair| pair.0 == 1.0);
        let pair_scores =
            positive.iter().flat_map(|high| negative.iter().map(|low| high.1.total_cmp(&low.1) as i64 + 1));
        let auc = pair_scores.sum::<i64>() as f64 / (2 * positive.len() * negative.len()) as f64;
        assert!((auc - get_test_score(&report, "auc")).abs() < 1e-4, "{model}");
    }
}

#[test]
fn columns_are_found_by_name_or_number_with_or_without_the_label() {
    let rows = generate_clicks(0..300);
    let lines_with_header = [&["Click,User,Ad,Serial".to_owned()], &rows[..]].concat();
    let directory = train_model(&lines_with_header.join("\n"), "--model fm --ignore serial");
    let expected = directory.run_predict(&lines_with_header.join("\n"), "").unwrap();
    assert_eq!(expected.lines().count(), 300);
    for (lines, columns, delimiter) in [
        (&lines_with_header, &[2, 1][..], ";"),
        (&lines_with_header, &[3, 2, 0, 1], "\t"),
        (&rows, &[0, 1, 2, 3], ","),
        (&rows, &[1, 2, 3], ","),
    ] {
        let content = select_columns(lines, columns, delimiter);
        for content in [content.replace('\n', &format!("{delimiter}\r\n")), content] {
            assert_eq!(directory.run_predict(&content, "").as_ref(), Ok(&expected), "{}", &content[..40]);
        }
    }
    let first = expected.split_inclusive('\n').next().unwrap();
    assert_eq!(directory.run_predict(&select_columns(&rows[..1], &[1, 2, 3], ","), "").unwrap(), first);
    let unlabeled = String::from_iter(rows.iter().map(|row| format!("?{}\n", &row[1..])));
    assert_eq!(directory.run_predict(&unlabeled, "").unwrap(), expected);

    for (content, message) in [
        (select_columns(&lines_with_header, &[0, 1, 3], ","), "line 1: no column is named `ad`"),
        (
            select_columns(&rows, &[1, 2], ","),
            "line 1: 2 cells, where the training file has 4 with its label and 3 without",
        ),
        (select_columns(&rows, &[1, 2, 3, 0], ","), "its label in column 1"),
        (format!("who,what,when\n{}", select_columns(&rows, &[1, 2, 3], ",")), "pass --header or --no-header"),
        (select_columns(&lines_with_header, &[1, 2], ",").repeat(2), "line 302: the header is repeated"),
        (select_columns(&lines_with_header, &[1, 2], ",") + "u1\n", "line 302: expected 2 cells and found 1"),
    ] {
        let error = directory.run_predict(&content, "").unwrap_err();
        assert!(error.contains(message), "{error}");
    }
}

#[test]
fn first_row_is_never_silently_dropped_as_a_header_or_title() {
    let rows = generate_clicks(0..300);
    let text_labeled = Vec::from_iter(
        rows.iter().map(|row| format!("{}{}", ["ham", "spam"][row.starts_with('1') as usize], &row[1..])),
    );
    let (numeric_labeled, text_labeled) =
        (train_model(&rows.join("\n"), ""), train_model(&text_labeled.join("\n"), "--positive spam"));
    for (directory, content, expected_error) in [
        (&numeric_labeled, "?,u1,a1,s1\n", None),
        (&numeric_labeled, "?,u1,a1,s1\n1,u2,a2,s2\n", None),
        (&numeric_labeled, "u1,,\nu2,a2,s2\nu2,a2,s2\n", Some("line 1: this may be a title or a row")),
        (&text_labeled, "ham,u1,a1,s1\n", None),
        (&text_labeled, "ham,u1,a1,s1\nspam,u2,a2,s2\n", Some("line 1: this may be a header")),
    ] {
        let expected = directory.run_predict(content, "--no-header").unwrap();
        assert_eq!(expected.lines().count(), content.lines().count());
        match expected_error {
            None => assert_eq!(directory.run_predict(content, ""), Ok(expected)),
            Some(message) => assert!(directory.run_predict(content, "").unwrap_err().contains(message)),
        }
    }
}

#[test]
fn pairs_of_ids_one_column_and_sparse_lines_need_no_label() {
    let ratings = Vec::from_iter(generate_ratings(300, 1.0).lines().map(|line| format!("{line},2020")));
    let directory = train_model(&ratings.join("\n"), "--model mf");
    assert_eq!(
        directory.run_predict(&select_columns(&ratings, &[0, 1], ","), "").unwrap(),
        directory.run_predict(&ratings.join("\n"), "").unwrap()
    );

    let rows = generate_clicks(0..300);
    let directory = train_model(&select_columns(&rows, &[0, 1], ","), "");
    assert_eq!(
        directory.run_predict(&select_columns(&rows, &[1], ","), "").unwrap(),
        directory.run_predict(&select_columns(&rows, &[0, 1], ","), "").unwrap()
    );

    let to_sparse_lines =
        |columns| select_columns(&rows, columns, " ").replace('u', "1").replace(" a", ":1 2").replace('\n', ":0.5\n");
    let directory = train_model(&to_sparse_lines(&[0, 1, 2]), "--model fm");
    let expected = directory.run_predict(&to_sparse_lines(&[0, 1, 2]), "").unwrap();
    assert_eq!(
        (expected.lines().count(), directory.run_predict(&to_sparse_lines(&[1, 2]), "").as_ref()),
        (300, Ok(&expected))
    );
    assert!(directory.run_predict(&rows.join("\n"), "").is_err());
}

#[test]
fn unseen_values_cause_a_warning() {
    let (lines_with_header, unseen_rows) =
        (format!("click,user,ad,serial\n{}", generate_clicks(0..600).join("\n")), generate_clicks(600..900));
    let prediction_input = format!("click,user,ad,serial\n{}", unseen_rows.join("\n"));
    for model in ["fm", "wide-deep --hidden 4"] {
        let options = format!("--model {model} --ignore serial");
        let directory = train_model(&lines_with_header, &options);
        for (content, expected) in [
            (prediction_input.clone(), ""),
            (prediction_input.replacen(",u1,", ",new,", 2), ""),
            (prediction_input.replace(",a3,", ",A3,"), "% of column 3 (`ad`)."),
            (prediction_input.replace("user,ad", "ad,user"), ": 100% of column 3 (`user`), 100% of column 2 (`ad`)."),
            (select_columns(&unseen_rows, &[0, 1, 3, 2], ","), ": 100% of column 3."),
        ] {
            std::fs::write(directory.0.path().join("rows.txt"), content).unwrap();
            let stderr = directory.build_command("predict --checkpoint saved rows.txt").output().unwrap().stderr;
            let report = directory.expect_train_report(&format!("train.txt {options} --epochs 1 --test rows.txt"));
            for message in [String::from_utf8(stderr).unwrap(), report["warnings"].to_string()] {
                assert!(
                    message.contains(expected) && message.contains("did not occur in training") != expected.is_empty(),
                    "{message}"
                );
            }
        }
    }
}

#[test]
fn entries_with_another_format_are_rejected_and_outliers_are_compressed() {
    let (pairs, triples) = ("1 3:1 5:1\n0 4:1 5:1\n".repeat(50), "1 0:3:1 1:5:1\n0 0:4:1 1:5:1\n".repeat(50));
    for (training, other, entry_format) in
        [(&pairs, &triples, "form index:value"), (&triples, &pairs, "form field:index:")]
    {
        let directory = train_model(training, "--model fm");
        assert!(directory.run_predict(other, "").unwrap_err().contains(entry_format));
        assert!(directory.expect_train_error("train.txt --test rows.txt").contains(entry_format));
        assert!(directory.expect_train_error("train.txt rows.txt").contains(entry_format));
        assert!(directory.run_predict(training.split(' ').nth(1).unwrap(), "").is_ok());
    }
    let prediction = train_model(&pairs, "--model fm").run_predict("3:1e38 5:1e38", "").unwrap();
    assert!((0.0..=1.0).contains(&prediction.trim().parse::<f32>().unwrap()));
}

#[test]
fn keep_option_preserves_cells_as_text_and_escapes_formulas() {
    let directory =
        train_model(&format!("click,user,ad,serial\n{}", generate_clicks(0..300).join("\n")), "--ignore serial");
    let cells = ["007", "1e400", "\"a,\"\"b\"\"\nc\"", "-5", "@name", "=1+1", "+cmd|x!A1"];
    let content = String::from_iter(cells.iter().map(|cell| format!("u1,{cell},a1\n")));
    let prediction = directory.run_predict("user,ad\nu1,a1", "").unwrap();
    let escaped_cells = cells.map(|cell| if cell.starts_with(['=', '+']) { format!("'{cell}") } else { cell.into() });
    let expected = String::from_iter(escaped_cells.iter().map(|cell| format!("{cell},u1,{prediction}")));
    assert_eq!(directory.run_predict(&format!("user,ID,ad\n{content}"), "--keep id,1").unwrap(), expected);
    assert!(
        directory.run_predict("user,ad\nu1,a1", "--keep id").unwrap_err().contains("--keep: no column is named `id`")
    );
}

/// Every release must read these checkpoints, and compute the same ids and predictions from the same cells.
#[test]
fn models_of_format_version_1_still_predict() {
    let directory = TestDirectory::new().with_file("rows.csv", "ad,user,price\na0,u1,3\na2,u2,140\nnew,u5,\n");
    for (model, digest, expected) in [
        ("fm", "f4f372f68dee3486", [0.759390, 0.165198, 0.532932]),
        ("deepfm", "0f38852d2c80bddf", [0.720551, 0.257223, 0.561121]),
    ] {
        let checkpoint_path = format!("{}/../../tests/vectors/version-1/{model}", env!("CARGO_MANIFEST_DIR"));
        let run_on_checkpoint = |command| {
            String::from_utf8(directory.build_command(command).arg(&checkpoint_path).output().unwrap().stdout).unwrap()
        };
        assert!(run_on_checkpoint("inspect").ends_with(&format!("{digest}\n")));
        let predictions = Vec::from_iter(
            run_on_checkpoint("predict rows.csv --checkpoint").lines().map(|line| line.parse::<f64>().unwrap()),
        );
        assert!(
            predictions.len() == 3
                && predictions.iter().zip(expected).all(|(actual, expected)| (actual - expected).abs() < 1e-5),
            "{predictions:?}"
        );
    }
}
