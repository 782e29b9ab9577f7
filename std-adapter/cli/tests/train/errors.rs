//! Tests that malformed or ambiguous input is rejected with its location and cause.

use crate::{TestDirectory, generate_clicks};

#[track_caller]
fn assert_rejected(content: impl AsRef<[u8]>, options: &str, expected: &str) {
    let message = TestDirectory::new().with_file("rows", content).expect_train_error(&format!("rows {options}"));
    assert!(message.contains(expected), "expected {expected:?} in {message:?}");
}

/// Generates a header and 3,000 rows, and inserts `text` at the 1-based `line_number`.
fn generate_clicks_with_line(line_number: usize, text: &str) -> String {
    let mut lines = generate_clicks(0..3000);
    lines.insert(0, "click,user,ad,serial".into());
    lines.insert(line_number - 1, text.into());
    lines.join("\r\n")
}

#[test]
fn malformed_row_error_includes_the_line_number() {
    assert_rejected(generate_clicks_with_line(2, "1,u1"), "", "rows, line 2: expected 4 cells and found 2");
    assert_rejected(
        generate_clicks_with_line(2500, "\r\n\r\n1,u1,a1,7,8"),
        "",
        "rows, line 2502: expected 4 cells and found 5",
    );
    assert_rejected(generate_clicks_with_line(2500, "2,u1,a1,7"), "", "rows, line 2500: the label `2`");
    assert_rejected("y,a\nNA,b\n,c\n", "--label y", "rows: the label, column 1 (`y`), is missing in every row");
    assert_rejected(generate_clicks_with_line(9, "1,u1,a1,\"7"), "", "rows, line 9: unbalanced quote");
    assert_rejected(
        generate_clicks_with_line(9, "1,5\" nail,a1,7\n0,3\" nail,a1,7"),
        "",
        "rows, line 9: unbalanced quote",
    );
    assert_rejected(
        generate_clicks_with_line(2500, "1,u1,a1,1 200"),
        "--numeric serial",
        "rows, line 2500: column 4 is --numeric, and `1 200`",
    );
    assert_rejected(
        generate_clicks_with_line(900, "Click,user,ad,serial"),
        "--positive 1",
        "rows, line 900: the header is repeated",
    );
    assert_rejected("1,1,good\n1,2,4\n2,2,3\n", "--model mf", "rows, line 1: the rating `good`");
    assert_rejected("1,2,4\n".repeat(30) + "Total,60,120\n", "--model mf", "rows, line 31: the last rating is the sum");
    assert_rejected("maybe,a,b\n1,a,b\n0,c,b\n", "", "rows, line 1: the label `maybe`");
    assert_rejected("1\n0,a,b\n1,a,b\n", "", "rows, line 1: expected 3 cells");
    assert_rejected("1 3:1\n0 4:1\n\n1 3:nan\n", "", "rows, line 4: `3:nan` is not of the form index:value");
    assert_rejected("1 0:3:1\n0 1:4:1\n1 3:1\n", "", "rows, line 3: `3:1` is not of the form field:index:value");
}

#[test]
fn unclosed_quote_does_not_buffer_the_whole_file() {
    let rows = format!("{}1,\"open\n{}", "0,a\n1,b\n".repeat(600), format!("0,{}\n", "x".repeat(999)).repeat(17_000));
    assert_rejected(rows, "", "rows, line 1201: the row is longer than 16 MiB");
}

#[test]
fn invalid_label_errors_include_a_hint() {
    let adult_rows = "39,Male,<=50K\n50,Female,>50K\n38,Male,<=50K\n";
    assert_rejected(adult_rows, "", "two values: 2 (`Female`, `Male`), 3 (`<=50K`, `>50K`)");
    assert_rejected(
        adult_rows,
        "--label 3 --positive >50K.",
        "only one class: `<=50K` (negative): 2; `>50K` (negative): 1",
    );
    assert_rejected("1,a\nyes,b\n", "", "rows: there is only one class: `1` (positive): 1; `yes` (positive): 1");
    assert_rejected("1,a\n0,b\n-1,c\n", "", "may be three classes");
    assert_rejected(generate_clicks_with_line(2, "1,u,a,1"), "--label serial --positive 7", "more than 100 values");
    assert_rejected("0,a\n\x1b[2J,a\n1,b", "", "`\\u{1b}[2J`");
}

#[test]
fn label_column_is_suggested_for_a_sorted_file() {
    let format_row = |row| format!("u{},{},{}\n", row % 9, row / 600, if row < 29_990 { "kept" } else { "lost" });
    assert_rejected((0..30_000).map(format_row).collect::<String>(), "", "two values: 3 (`kept`, `lost`)\n");
    assert_rejected("4 1:1\n3 2:1\n5 1:1\n", "", "specify the positive values with --positive, or pass --model mf");
}

#[test]
fn unsuitable_options_produce_a_warning() {
    let directory = TestDirectory::new()
        .with_file("clicks", generate_clicks(0..1000).join("\n"))
        .with_file("separable", "1,a\n0,b\n".repeat(100));
    let get_warnings = |arguments| directory.expect_train_report(arguments)["warnings"].to_string();
    assert_eq!(get_warnings("clicks"), "[]");
    assert!(get_warnings("clicks --lr 100").contains("always predicting the mean label has a lower loss (log loss 0."));
    assert!(get_warnings("separable --optimizer ftrl").contains("the validation loss was still decreasing"));
}

#[test]
fn possible_thousands_separators_produce_a_warning() {
    for (first_value, is_ambiguous) in [("950", true), ("0.950", false), ("9.5", false), ("9.500", false)] {
        let directory =
            TestDirectory::new().with_file("rows", format!("1;{first_value}\n0;1.200\n1;-77.516\n").repeat(20));
        let warnings = directory.expect_train_report("rows --numeric 2 --epochs 1")["warnings"].to_string();
        assert_eq!(
            warnings.contains("rows, column 2: numbers like 1.200 are parsed as 1.2"),
            is_ambiguous,
            "{first_value}"
        );
    }
}

#[test]
fn broken_pipe_on_stdout_is_not_an_error() {
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    let directory = TestDirectory::new().with_file("rows", generate_clicks(0..100).join("\n"));
    let output = directory.build_command("train rows --epochs 1").stdout(writer).output().unwrap();
    assert!(output.status.success() && output.stderr.is_empty(), "{output:?}");
}

#[test]
fn empty_and_unsupported_files_are_rejected() {
    assert_rejected("", "", "rows has no rows");
    assert_rejected("click,user\n", "", "rows has a header and no rows");
    assert_rejected(b"\x1f\x8b\x08\0\0\0\0\0\0\x03", "", "while writing a temporary copy");
    assert_rejected("1,a\n0,b\n", "--holdout 0.001", "2 rows leave none for testing");
    assert!(TestDirectory::new().expect_train_error("absent.csv").contains("absent.csv: "));
}

#[test]
fn invalid_options_are_rejected() {
    let rows = generate_clicks_with_line(2, "1,u,a,1");
    assert_rejected(&rows, "--label clicks", "no column is named `clicks`; the header has `click`, `user`");
    assert_rejected(&rows, "--ignore 2-5", "--ignore 2-5: column numbers must be in the range 1 to 4");
    assert_rejected(&rows, "--label 0", "--label 0: column numbers must be in the range 1 to 4");
    assert_rejected(&rows, "--ignore 2-4", "no feature column remains");
    assert_rejected(&rows, "--numeric 1-2", "which is the label");
    assert_rejected(&rows, "--user user", "require --model mf");
    assert_rejected(&rows, "--dim 4", "--dim needs a model with factors");
    assert_rejected(&rows, "--holdout 1", ">= 0 and < 1");
    assert_rejected(&rows, "--model fm --optimizer sgd --lr 1000 --workers 2", "try a lower --lr");
    assert_rejected(
        format!("1{0}\n0{0}\n", ",a".repeat(99)).repeat(1500),
        "--model fm --dim 4096 --batch 3000",
        "lower --batch",
    );
    assert_rejected("y,a,A\n1,2,3\n0,3,4\n", "--ignore a", "columns 2 and 3 are both named `a`");
    assert_rejected("1 3:1\n0 4:1\n", "--ignore 2", "have no columns");
}

#[test]
fn test_file_with_a_different_schema_is_rejected() {
    let directory = TestDirectory::new()
        .with_file("rows", generate_clicks_with_line(2, "1,u,a,1"))
        .with_file("narrow", "1,u1,a1\n0,u2,a2\n")
        .with_file("renamed", "click,person,ad,serial\n1,u1,a1,7\n")
        .with_file("pairs", "1 3:1\n0 4:1\n");
    assert!(
        directory
            .expect_train_error("rows --test narrow")
            .contains("narrow, line 1: 3 cells, where the first training file has 4")
    );
    assert!(directory.expect_train_error("rows --test renamed").contains("renamed, line 1: no column is named `user`"));
    assert!(directory.expect_train_error("rows --test pairs").contains("must both be delimited text"));
}
