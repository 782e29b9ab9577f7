//! Tests that the same rows in different file formats train the same model.

use std::io::Write;

use flate2::Compression;
use flate2::write::GzEncoder;

use crate::{TestDirectory, generate_clicks, generate_ratings, get_test_score};

const HEADER: &str = "click,user,ad,serial";

fn compress_gzip(text: &str) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(text.as_bytes()).unwrap();
    encoder.finish().unwrap()
}

fn map_lines(text: &str, transform: impl Fn(&str) -> String) -> String {
    text.lines().map(|line| transform(line) + "\n").collect()
}

fn replace_labels(text: &str, negative: &str, positive: &str) -> String {
    map_lines(text, |line| format!("{}{}", if line.starts_with('1') { positive } else { negative }, &line[1..]))
}

/// Trains on `content` with `options`, and returns the row count, the digest and the test metrics as one string.
#[track_caller]
fn train_and_summarize(content: impl AsRef<[u8]>, options: &str) -> String {
    let report =
        TestDirectory::new().with_file("rows", content).expect_train_report(&format!("rows --epochs 1 {options}"));
    format!("{} {} {}", report["rows"], report["digest"], report["test"])
}

#[test]
fn delimiters_quotes_line_endings_and_titles_do_not_change_the_model() {
    let without_header = generate_clicks(0..600).join("\n") + "\n";
    let with_header = format!("{HEADER}\n{without_header}");
    let expected = train_and_summarize(&without_header, "");
    for (name, original) in [("no-header", &without_header), ("with-header", &with_header)] {
        let quoted = map_lines(original, |line| format!("\"{}\"", line.replace(',', "\",\"")));
        let variants = [
            ("unmodified", original.clone()),
            ("byte-order mark", format!("\u{feff}{original}")),
            ("CRLF", original.replace('\n', "\r\n")),
            ("CR", original.replace('\n', "\r")),
            ("no final newline", original.trim_end().to_owned()),
            ("tabs", original.replace(',', "\t")),
            ("semicolons", original.replace(',', ";")),
            ("spaces", original.replace(',', " , ")),
            ("quotes, spaces and CRLF", quoted.replace(',', ", ").replace('\n', "\r\n")),
            ("quotes", quoted),
            ("blank lines", format!("\n{}", original.replace('\n', "\n\n  \n,,,\n"))),
            ("title", format!("Clicks of May, by user\n\n{original}")),
            ("padded title", format!("Clicks,,,\n,,,\n{original}")),
            ("trailing delimiter", original.replace('\n', ",\n")),
        ];
        for (variant, text) in variants {
            assert_eq!(train_and_summarize(text, ""), expected, "{name}, {variant}");
        }
    }
    assert_eq!(
        train_and_summarize([compress_gzip(&with_header[..999]), compress_gzip(&with_header[999..])].concat(), ""),
        expected
    );
    assert_eq!(train_and_summarize(format!("0,1,2,3\n{without_header}"), ""), expected);
    assert_eq!(
        train_and_summarize(format!("A,b,c,d\n{}\n{without_header}", HEADER.to_uppercase()), "--label Click"),
        expected
    );
    let label_last = map_lines(&with_header, |line| line.split_once(',').map(|(a, b)| format!("{b},x,{a}")).unwrap());
    assert_eq!(train_and_summarize(&label_last, "--label click --ignore 4"), expected);
    assert_eq!(train_and_summarize(&label_last, "--label 5 --ignore 4-4"), expected);
}

#[test]
fn report_names_the_label_column() {
    let directory = TestDirectory::new().with_file("rows", format!("{HEADER}\n{}", generate_clicks(0..100).join("\n")));
    assert_eq!(
        directory.expect_train_report("rows --epochs 1")["notes"][0],
        "rows starts with a header; the label is column 1 (`click`)"
    );
}

#[test]
fn colons_in_cells_are_not_detected_as_sparse_entries() {
    let rows = generate_clicks(0..300).join("\n");
    let expected = train_and_summarize(&rows, "--ignore 4");
    assert_eq!(train_and_summarize(map_lines(&rows, |line| format!("{line} 12:30:00")), "--ignore 4"), expected);
    assert_eq!(train_and_summarize(format!("{rows} 12:30"), "--ignore 4"), expected);
    for cell in ["2014-10-21T09:00:00", "https://example.org/7"] {
        assert_eq!(
            train_and_summarize(format!("1\t{cell}1\n0\t{cell}0\n").repeat(50), ""),
            train_and_summarize(format!("1,{cell}1\n0,{cell}0\n").repeat(50), "")
        );
    }
}

#[test]
fn equivalent_label_encodings_train_the_same_model() {
    let rows = generate_clicks(0..300).join("\n");
    let expected = train_and_summarize(&rows, "");
    for (negative, positive) in [("-1", "+1"), ("0.0", "1.0"), ("False", "TRUE"), ("no", "Yes")] {
        assert_eq!(train_and_summarize(replace_labels(&rows, negative, positive), ""), expected, "{positive}");
    }
    let text_labels = format!("{HEADER}\n{}", replace_labels(&rows, "left", "ÄLTER").replacen("ÄLTER", "older", 5));
    assert_eq!(train_and_summarize(&text_labels, "--positive älter --positive Older"), expected);
    let report = TestDirectory::new()
        .with_file("rows", text_labels)
        .expect_train_report("rows --epochs 1 --positive älter --positive Older");
    let labels = report["labels"].as_array().unwrap();
    assert!(labels.contains(&serde_json::json!({"label": "older", "positive": true, "rows": 5})));
    assert_eq!(labels.iter().map(|label| label["rows"].as_u64().unwrap()).sum::<u64>(), 300);
}

#[test]
fn tokens_differ_by_text_and_numbers_by_value() {
    let generate_rows = |a: &str, b: &str| format!("1,{a}\n0,{b}\n").repeat(100);
    let get_auc = |a, b, options| {
        get_test_score(
            &TestDirectory::new()
                .with_file("rows", generate_rows(a, b))
                .expect_train_report(&format!("rows {options}")),
            "auc",
        )
    };
    assert_eq!(get_auc("10000169349117863715", "10000169349117863716", ""), 1.0);
    assert_eq!(get_auc("1000", "1e3", ""), 1.0);
    assert_eq!(get_auc("\"a,\nb\"", "\"a,\nc\"", ""), 1.0);
    assert_eq!(get_auc("1000", "1e3", "--numeric 2"), 0.5);
    assert_eq!(get_auc("0", "", "--numeric 2"), 1.0);
}

#[test]
fn additional_files_are_matched_to_the_first() {
    let (training, test) = (generate_clicks(0..500).join("\n"), generate_clicks(500..700).join("\n"));
    let reversed =
        map_lines(&format!("{HEADER}\n{test}"), |line| line.rsplit(',').collect::<Vec<_>>().join(";") + ";more");
    let directory = TestDirectory::new()
        .with_file("with-header", format!("{HEADER}\n{training}"))
        .with_file("no-header", &training)
        .with_file("test", &test)
        .with_file("test-with-header", format!("{HEADER}\n{test}"))
        .with_file("reversed", reversed);
    let get_test_report = |arguments| directory.expect_train_report(&format!("{arguments} --epochs 1"))["test"].clone();
    for arguments in ["with-header --test test", "with-header --test reversed", "no-header --test test-with-header"] {
        assert_eq!(get_test_report(arguments), get_test_report("no-header --test test"), "{arguments}");
    }
    assert_eq!(get_test_report("with-header reversed"), get_test_report("no-header test"));
}

#[test]
fn libsvm_libfm_and_libffm_lines_are_parsed() {
    let generate_lines = |format_line: fn(&str, &str, &str) -> String| {
        map_lines(&generate_clicks(0..3000).join("\n").replace(['u', 'a'], ""), |line| {
            let cells: Vec<_> = line.split(',').collect();
            format_line(cells[0], cells[1], cells[2])
        })
    };
    let libsvm_lines = generate_lines(|label, user, ad| format!("{label} 1{user}:1 9{ad}:1"));
    let irregular_lines =
        generate_lines(|label, user, ad| format!("{label}\tqid:3  1{user}:1.0 7:0 9{ad}:1e0 # \"note\r"));
    assert_eq!(
        train_and_summarize(format!("\u{feff}# made by: a script\n{irregular_lines}"), ""),
        train_and_summarize(&libsvm_lines, "")
    );
    for value in [":4096", ":0.0009765625"] {
        assert_eq!(
            train_and_summarize(libsvm_lines.replace(":1", value), "--model fm"),
            train_and_summarize(&libsvm_lines, "--model fm"),
            "{value}"
        );
    }
    for text in [libsvm_lines, generate_lines(|label, user, ad| format!("{label} 0:{user}:1 1:{ad}:1"))] {
        assert!(
            get_test_score(&TestDirectory::new().with_file("rows", text).expect_train_report("rows --model fm"), "auc")
                > 0.75
        );
    }
}

#[test]
fn rating_columns_are_selected_by_position_or_name() {
    let rows = generate_ratings(500, 1.0);
    let expected = train_and_summarize(&rows, "--model mf");
    assert_eq!(train_and_summarize(rows.replace(',', "\t").replace('\n', "\t881250949\n"), "--model mf"), expected);
    assert_eq!(train_and_summarize(format!("userId,movieId,rating\n{rows}"), "--model mf"), expected);
    let reversed = map_lines(&format!("who,what,stars\n{rows}"), |line| line.rsplit(',').collect::<Vec<_>>().join(","));
    assert_eq!(train_and_summarize(reversed, "--model mf --user who --item what --label stars"), expected);
}
