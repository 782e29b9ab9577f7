//! Tests that converted inputs train and predict exactly like the same rows in a CSV file. The Python package's
//! `test_files.py` has the Parquet and xz tests, whose files come from independent writers.

use std::io::{Cursor, Write};

use flate2::write::GzEncoder;
use zip::ZipWriter;
use zip::write::SimpleFileOptions;

use crate::{TestDirectory, generate_clicks, generate_ratings};

/// Trains on `content` with `options`, predicts its rows, and returns the digest followed by the predictions.
#[track_caller]
fn train_and_predict(content: impl AsRef<[u8]>, model_options: &str, read_options: &str) -> String {
    let directory = TestDirectory::new().with_file("rows", content);
    let report =
        directory.expect_train_report(&format!("rows --epochs 1 --checkpoint run {model_options} {read_options}"));
    let predictions = directory.run_command(&format!("predict --checkpoint run rows {read_options}")).unwrap();
    assert_eq!(predictions.lines().count() as u64, report["rows"].as_u64().unwrap());
    format!("{}\n{predictions}", report["digest"])
}

#[track_caller]
fn assert_rejected(content: impl AsRef<[u8]>, options: &str, expected: &str) {
    let message = TestDirectory::new().with_file("rows", content).expect_train_error(&format!("rows {options}"));
    assert!(message.contains(expected), "expected {expected:?} in {message:?}");
}

/// Formats the cells of each line of the CSV text `rows`, and its index, with `format_row`.
fn map_rows(rows: &str, format_row: impl Fn(usize, &[&str]) -> String) -> String {
    rows.lines().enumerate().map(|(index, line)| format_row(index, &Vec::from_iter(line.split(','))) + "\n").collect()
}

fn encode_utf16(text: &str, to_bytes: fn(u16) -> [u8; 2]) -> Vec<u8> {
    format!("\u{feff}{text}").encode_utf16().flat_map(to_bytes).collect()
}

fn compress_gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(bytes).and_then(|()| encoder.finish()).unwrap()
}

fn compress_bzip2(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = bzip2::write::BzEncoder::new(Vec::new(), bzip2::Compression::fast());
    encoder.write_all(bytes).and_then(|()| encoder.finish()).unwrap()
}

fn compress_zstd(bytes: &[u8]) -> Vec<u8> {
    zstd::encode_all(bytes, 1).unwrap()
}

fn create_zip(entries: &[(&str, &[u8])]) -> Vec<u8> {
    let mut writer = ZipWriter::new(Cursor::new(Vec::new()));
    for (name, content) in entries {
        writer.start_file(*name, SimpleFileOptions::default()).unwrap();
        writer.write_all(content).unwrap();
    }
    writer.finish().unwrap().into_inner()
}

#[test]
fn delimiters_encodings_and_compression_do_not_change_the_model() {
    let rows = generate_ratings(200, 1.0);
    let text = format!("user,item,rating\n{rows}");
    let (head, tail) = text.as_bytes().split_at(999);
    let expected = train_and_predict(&text, "--model mf", "");
    let quoted = map_rows(&text, |_, cells| format!("\"{}\"", cells.join("\" \"")));
    let variants: [(&str, Vec<u8>); _] = [
        ("colons", rows.replace(',', "::").into()),
        ("colons, title and CRLF", format!("Ratings, May\n{}", text.replace(',', "::")).replace('\n', "\r\n").into()),
        ("pipes", text.replace(',', "|").into()),
        ("padded pipes", rows.replace(',', " | ").into()),
        ("spaces", rows.replace(',', "   ").into()),
        ("spaces and quotes", quoted.into()),
        ("decimal commas", rows.replace(',', ";").replace('.', ",").into()),
        ("tabs and decimal commas", encode_utf16(&text.replace(',', "\t").replace('.', ","), u16::to_le_bytes)),
        ("UTF-16LE", encode_utf16(&text.replace(',', "\t").replace('\n', "\r\n"), u16::to_le_bytes)),
        ("gzipped UTF-16BE", compress_gzip(&encode_utf16(&text, u16::to_be_bytes))),
        ("two bzip2 streams", [compress_bzip2(head), compress_bzip2(tail)].concat()),
        ("two zstd frames", [compress_zstd(head), compress_zstd(tail)].concat()),
        ("zip", create_zip(&[("__MACOSX/._rows.csv", b"\0"), ("data/", b""), ("data/rows.csv", text.as_bytes())])),
    ];
    for (name, content) in variants {
        assert_eq!(train_and_predict(content, "--model mf", ""), expected, "{name}");
    }
    for (delimiter, option) in [("^", "^"), ("<>", "<>"), ("\x01", "\\x01"), ("\t", "tab")] {
        let option = format!("--delimiter {option}");
        assert_eq!(train_and_predict(text.replace(',', delimiter), "--model mf", &option), expected, "{option}");
    }
}

#[test]
fn delimiters_inside_cells_are_not_detected() {
    let rows = generate_clicks(0..100).join("\n");
    for suffix in ["|x|y|z|w|v", " x y z w v"] {
        let format_rows =
            |quote: &str| map_rows(&rows, |_, cells| format!("{},{quote}{}{suffix}{quote}", cells[0], cells[1]));
        let expected = train_and_predict(format_rows("\""), "", "--delimiter ,");
        let directory = TestDirectory::new().with_file("rows", format_rows(""));
        directory.expect_train_report("rows --epochs 1 --checkpoint run");
        // This file has no label, and so no comma.
        let directory = directory.with_file("cells", map_rows(&format_rows(""), |_, cells| cells[1].into()));
        let predictions = directory.run_command("predict --checkpoint run rows").unwrap();
        assert!(expected.ends_with(&predictions), "{suffix}");
        assert_eq!(directory.run_command("predict --checkpoint run cells").unwrap(), predictions, "{suffix}");
    }
}

#[test]
fn decimal_commas_are_detected_when_they_outnumber_the_semicolons() {
    let rows = map_rows(&generate_clicks(0..200).join("\n"), |index, cells| {
        format!("{}.0,{}.5,1234.{index}", cells[0], index % 7)
    });
    let localized = rows.replace(',', ";").replace('.', ",").replace("1234", "1.234");
    assert_eq!(train_and_predict(localized, "", ""), train_and_predict(rows, "", ""));
}

#[test]
fn decimal_commas_and_thousands_separators_are_distinguished() {
    // The second column has three decimals, so its comma alone could separate thousands.
    let rows = map_rows(&generate_clicks(0..200).join("\n"), |row, cells| {
        format!("{}\t{}.{}\t{}.5%\t{row}.25 €", cells[0], row % 9 + 1, row + 100, row % 7)
    });
    let (expected, localized) = (train_and_predict(&rows, "", ""), rows.replace('.', ","));
    let quoted = String::from_iter(localized.lines().map(|line| format!("\"{}\"\n", line.replace('\t', "\",\""))));
    for content in [localized.replace('\t', ";"), quoted, localized] {
        assert_eq!(train_and_predict(&content, "", ""), expected, "{content}");
    }
    let format_amounts = |separator: &str| {
        map_rows(&generate_clicks(0..200).join("\n"), |row, cells| {
            format!("{}\t{}{separator}{}\t{row}.5", cells[0], row % 9 + 1, row + 100)
        })
    };
    assert_eq!(train_and_predict(format_amounts(","), "", ""), train_and_predict(format_amounts(""), "", ""));
}

#[test]
fn pairs_in_a_multi_valued_column_are_not_decimal_numbers() {
    let format_pairs = |separator: &str| {
        map_rows(&generate_clicks(0..200).join("\n"), |row, cells| {
            format!("{}\t{}\t{}{separator}{}", cells[0], cells[1], row % 17, row % 19)
        })
    };
    let expected = train_and_predict(format_pairs("|"), "--multi-valued 3", "");
    assert_eq!(train_and_predict(format_pairs(","), "--multi-valued 3", ""), expected);
}

#[test]
fn lists_of_integers_keep_their_commas() {
    let format_rows = |delimiter: &str| {
        map_rows(&generate_clicks(0..200).join("\n"), |row, cells| {
            let elements = Vec::from_iter((0..=row % 4).map(|index| (row % 17 + index).to_string()));
            format!("{}{delimiter}{}", cells[0], elements.join(","))
        })
    };
    assert_eq!(train_and_predict(format_rows(";"), "", ""), train_and_predict(format_rows("\t"), "", ""));
}

#[test]
fn json_arrays_of_one_element_are_multi_valued() {
    let json = map_rows(&generate_clicks(0..200).join("\n"), |row, cells| {
        format!(r#"{{"click": {}, "ids": [{}], "names": ["New {}"]}}"#, cells[0], row % 50, cells[1])
    });
    let csv = map_rows(&generate_clicks(0..200).join("\n"), |row, cells| {
        format!("{},{}|,New {}|", cells[0], row % 50, cells[1])
    });
    let report = TestDirectory::new().with_file("rows", &json).expect_train_report("rows --epochs 1");
    assert_eq!(report["columns"][0]["kind"], "multi-valued");
    assert_eq!(train_and_predict(json, "", ""), train_and_predict(csv, "--multi-valued 2,3", ""));
}

#[test]
fn bare_quotes_in_tab_separated_cells_are_literal() {
    let rows = generate_clicks(0..1200).join("\n");
    let cases: [&[(usize, &str)]; _] = [
        &[(1100, "5\" nail")],
        &[(0, "\"Unclosed")],
        &[(5, "\"Unclosed"), (9, "12\"")],
        &[(5, "5\" nail"), (6, "\"Weird Al\" Y"), (7, "3\" nail")],
    ];
    for titles in cases {
        let get_title = |row| titles.iter().find(|(index, _)| *index == row).map_or("plain", |(_, title)| title);
        let tsv = map_rows(&rows, |row, cells| format!("{}\t{}\t{}", cells[0], get_title(row), cells[1]));
        let csv = map_rows(&rows, |row, cells| {
            format!("{},\"{}\",{}", cells[0], get_title(row).replace('"', "\"\""), cells[1])
        });
        assert_eq!(train_and_predict(tsv, "--holdout 0", ""), train_and_predict(csv, "--holdout 0", ""), "{titles:?}");
    }
    let multiline = "1,\"a\nb\",c\n0,\"d \"\"e\"\"\",f\n".repeat(20);
    assert_eq!(train_and_predict(multiline.replace(',', "\t"), "", ""), train_and_predict(multiline, "", ""));
}

#[test]
fn json_lines_are_flattened_to_columns() {
    let rows = generate_clicks(0..1100).join("\n");
    let csv = map_rows(&rows, |row, cells| {
        let (click, user, ad, late) = (cells[0], cells[1], cells[2], if row > 1050 { "x" } else { "" });
        format!("{click},\"{user}\t\"\"é\"\"\",10000000000000000000{click}{},{ad}|t{},{late}", row % 2, row % 3)
    });
    let json = map_rows(&rows, |row, cells| {
        let (click, user, ad) = (cells[0], cells[1], cells[2]);
        let mut members = vec![
            format!(r#""click": {}"#, click == "1"),
            format!(r#""user": {{"name": "{user}\t\"\u00e9\"", "id": 10000000000000000000{click}{}}}"#, row % 2),
            format!(r#""tags": ["{ad}", null, ["t{}"]]"#, row % 3),
        ];
        members.extend((row > 1050).then(|| r#""late": "x""#.to_owned()));
        members.rotate_left(row % 2);
        format!("{{{}}}\r\n", members.join(", "))
    });
    assert_eq!(
        train_and_predict(format!("\u{feff}{json}"), "--label click", ""),
        train_and_predict(format!("click,user.name,user.id,tags,late\n{csv}"), "--label click", "")
    );
}

#[test]
fn records_of_only_nulls_are_predicted() {
    let directory = TestDirectory::new()
        .with_file("rows", format!("y,x\n{}", "1,\n0,a\n".repeat(20)))
        .with_file("objects", "{}\n{\"x\": \"a\"}\n{\"x\": null}\n");
    directory.expect_train_report("rows --epochs 1 --checkpoint run");
    let predict_rows = |file| directory.run_command(&format!("predict --checkpoint run {file}")).unwrap();
    assert_eq!(Vec::from_iter(predict_rows("objects").lines()), Vec::from_iter(predict_rows("rows").lines().take(3)));
}

#[test]
fn vowpal_wabbit_lines_are_sparse_entries() {
    let rows = generate_clicks(0..200).join("\n");
    let libsvm =
        map_rows(&rows, |_, cells| format!("{} u^{}:1 ad^{}:3 ad^size^big:2 ^bias:1", cells[0], cells[1], cells[2]));
    let format_examples = |head: fn(&str, usize) -> String| {
        map_rows(&rows, |row, cells| {
            format!("{}|u {} |ad:2 {}:1.5 size:big | bias", head(cells[0], row), cells[1], cells[2])
        })
    };
    let examples = format_examples(|label, row| format!("{label} {}", ["", "1.0 ", "'tag ", "1 tag"][row % 4]));
    let expected = train_and_predict(libsvm, "", "");
    assert_eq!(train_and_predict(&examples, "", ""), expected);

    let unlabeled =
        format_examples(|label, row| [String::new(), "'tag ".into(), format!("{label} 2.5 ")][row % 3].clone());
    let directory = TestDirectory::new().with_file("rows", examples).with_file("unlabeled", unlabeled);
    directory.expect_train_report("rows --epochs 1 --checkpoint run");
    let predictions = directory.run_command("predict --checkpoint run unlabeled").unwrap();
    assert_eq!(expected.split_once('\n').unwrap().1, predictions);
}

#[test]
fn malformed_records_are_rejected_with_their_location() {
    let objects = "{\"y\": 1, \"x\": \"a\\nb\"}\n{\"y\": 0, \"x\": \"c\"}\n";
    assert_rejected(format!("{objects}\n{{\"y\": 1,"), "", "rows, line 4: invalid JSON: EOF");
    assert_rejected(format!("# Clicks\n{objects}"), "", "rows, line 1: invalid JSON");
    assert_rejected(format!("{objects}[1]"), "", "rows, line 3: invalid JSON: invalid type: sequence");
    assert_rejected(format!("{objects}{{\"y\": 1, \"y\": 0}}"), "", "rows, line 3: the key `y` occurs twice");
    assert_rejected(format!("{objects}{{\"y\": 7}}"), "", "rows, row 3: the label `7`");
    assert_rejected(objects, "--label z", "rows: --label: no column is named `z`");
    assert_rejected(format!("{{\"y\": {}{}}}", "[".repeat(9999), "]".repeat(9999)), "", "more than 32 levels");
    let examples = "1 |a x\n-1 |a y\n";
    assert_rejected(format!("{examples}1 2.5 |a x"), "", "rows, line 3: `2.5` follows the label");
    assert_rejected(format!("{examples}1 |a x:nan"), "", "rows, line 3: the value of `x:nan`");
    assert_rejected(format!("{examples}1 x"), "", "rows, line 3: a Vowpal Wabbit line needs a `|`");
    assert_rejected("1::a\n0::b\n\n1::a::b\n", "", "rows, line 4: expected 2 cells and found 3");
    assert_rejected("1,a\n0,b\n", "--delimiter ;", "--delimiter does not occur");
    assert_rejected("1^a\n0^b\n", "", "pass --delimiter");
}

#[test]
fn truncated_archives_are_rejected() {
    let text = generate_clicks(0..300).join("\n").into_bytes();
    for archive in [compress_bzip2(&text), compress_zstd(&text), create_zip(&[("rows.csv", &text)])] {
        assert_rejected(&archive[..archive.len() - 30], "", "rows");
    }
}

#[test]
fn unsupported_file_types_are_rejected_by_name() {
    let mut tar = vec![0; 1024];
    tar[257..265].copy_from_slice(b"ustar\x0000");
    let cases: [(Vec<u8>, &str); _] = [
        (b"ARROW1\0\0\xff\xff\xff\xff".into(), "Apache Arrow"),
        (b"SQLite format 3\0".into(), "SQLite"),
        (b"7z\xbc\xaf\x27\x1c\0\x04".into(), "7-Zip"),
        (b"\x93NUMPY\x01\0".into(), "NumPy"),
        (b"\xff\xfe\0\0a\0\0\0".into(), "UTF-32"),
        (b"1\0,\0a\0".into(), "UTF-16 without a byte-order mark"),
        (b"<?xml version=\"1.0\"?>\n<rows>".into(), "Extensible Markup Language"),
        (b"[\n  {\"y\": 1}\n]".into(), "a JSON document"),
        (compress_gzip(&tar), ".tar"),
        (create_zip(&[("[Content_Types].xml", b""), ("xl/workbook.xml", b"")]), ".xlsx"),
        (create_zip(&[("train.csv", b"1,a"), ("test.csv", b"0,b")]), "2 files (`train.csv`, `test.csv`)"),
    ];
    for (content, expected) in cases {
        assert_rejected(content, "", expected);
    }
    let signature_header = TestDirectory::new().with_file("rows", format!("PAR1,PAR2\n{}", "1,a\n0,b\n".repeat(20)));
    assert_eq!(signature_header.expect_train_report("rows --epochs 1")["rows"], 40);
}
