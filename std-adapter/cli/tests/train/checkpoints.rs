//! `train --checkpoint`, `inspect` and `export`.

use std::fs;

use embersync::{Job, TableSpec};
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use crate::{TestDirectory, generate_clicks, generate_ratings};

fn create_directory() -> TestDirectory {
    TestDirectory::new()
        .with_file("a.csv", generate_clicks(0..2000).join("\n"))
        .with_file("b.csv", generate_clicks(1..2001).join("\n"))
}

#[test]
fn saving_changes_no_result_and_a_finished_run_repeats_its_report() {
    let directory = create_directory();
    let expected = directory.expect_train_report("a.csv --model fm --workers 2");
    let command = "a.csv --model fm --workers 2 --checkpoint saved --checkpoint-every 40";
    assert_eq!(directory.expect_train_report(command)["digest"], expected["digest"]);
    let inspection = directory.inspect_checkpoint("saved");
    assert_eq!(
        (&inspection["digest"], &inspection["train"]["best_epoch"]),
        (&expected["digest"], &expected["best_epoch"])
    );
    assert_eq!(inspection["tables"].as_array().unwrap().len(), 6);
    assert!(directory.run_command("inspect saved").unwrap().contains(expected["digest"].as_str().unwrap()));

    // Neither the files' names nor the servers are part of a run.
    fs::rename(directory.0.path().join("a.csv"), directory.0.path().join("moved.csv")).unwrap();
    let resumed = directory.run_train(&format!("{} --servers 3 --json", command.replace("a.csv", "moved.csv")));
    assert!(String::from_utf8(resumed.stderr).unwrap().starts_with("Resuming from saved at the end of training"));
    let resumed: serde_json::Value = serde_json::from_slice(&resumed.stdout).unwrap();
    for field in ["digest", "test", "training_loss", "validation_loss"] {
        assert_eq!(resumed[field], expected[field]);
    }
    assert_eq!(directory.inspect_checkpoint("saved"), inspection);
}

#[test]
fn incompatible_run_is_rejected_with_its_differences() {
    let directory = create_directory();
    directory.expect_train_report("a.csv --epochs 1 --lr 0.1 --checkpoint saved");
    let inspection = directory.inspect_checkpoint("saved");
    for (arguments, expected) in [
        ("a.csv --epochs 1 --lr 0.3", "--lr was 0.1 and is 0.3."),
        ("a.csv --lr 0.1 --seed 4", "--epochs was 1 and is not set; --seed was 0 and is 4."),
        ("a.csv --epochs 1 --lr 0.1 --model fm", "--model was lr and is fm"),
        ("a.csv --epochs 1 --lr 0.1 --workers 2", "--workers was 1 and is 2"),
        ("a.csv --epochs 1 --lr 0.1 --ignore 4", "--ignore"),
        ("a.csv --epochs 1 --lr 0.1 --test b.csv", "--holdout (0 with --test) was 0.2 and is 0.0"),
        ("b.csv --epochs 1 --lr 0.1", "it was trained on a.csv, whose rows are not those of b.csv"),
        ("a.csv b.csv --epochs 1 --lr 0.1", "it was trained on a.csv, not a.csv, b.csv"),
    ] {
        let error = directory.expect_train_error(&format!("{arguments} --checkpoint saved"));
        assert!(error.contains(expected), "{error}");
    }
    let directory = directory.with_file("a.csv", generate_clicks(0..2000).join("\n").replacen("u1,", "u2,", 1));
    assert!(directory.expect_train_error("a.csv --epochs 1 --lr 0.1 --checkpoint saved").contains("a.csv has changed"));
    assert_eq!(directory.inspect_checkpoint("saved"), inspection);
}

#[test]
fn library_checkpoint_can_be_inspected_and_exported_but_not_resumed() -> embersync::Result<()> {
    let (directory, job) = (create_directory(), Job::local()?);
    let table = job.table("\u{1b}[2Jitems", TableSpec::ranged(10, 2))?;
    table.assign(&[3], &[1.0, 2.0])?;
    job.save(directory.0.path().join("library"), b"\xff")?;
    assert!(directory.expect_train_error("a.csv --checkpoint library").contains("another job is writing"));
    let table_report = &directory.inspect_checkpoint("library")["tables"][0];
    assert_eq!(
        (&table_report["rows"], &table_report["digest"]),
        (&1.into(), &format!("{:016x}", table.digest()?).into())
    );
    job.finish()?;
    assert!(!directory.run_command("inspect library").unwrap().contains('\u{1b}'));
    for command in ["train a.csv --checkpoint library", "predict --checkpoint library a.csv"] {
        assert!(
            directory
                .run_command(command)
                .unwrap_err()
                .contains("library: its checkpoint was not saved by `embersync train`")
        );
    }

    directory.run_command("export library model.safetensors").unwrap();
    let importing_job = Job::local()?;
    importing_job.import(directory.0.path().join("model.safetensors"))?;
    assert_eq!(importing_job.tables()?[0].len()?, 1);
    let part_path = "library/embersync-00000001/table-00000-00000-00000001.safetensors";
    let other_part_path = "other/embersync-00000001/table-00000-00000-00000001.safetensors";
    importing_job.save(directory.0.path().join("other"), &[])?;
    for output_path in [part_path, other_part_path, "other/embersync.lock"] {
        assert!(
            directory
                .run_command(&format!("export library {output_path}"))
                .unwrap_err()
                .contains("is reserved for checkpoint files")
        );
    }
    let mut bytes = fs::read(directory.0.path().join(part_path)).unwrap();
    *bytes.last_mut().unwrap() ^= 1;
    let directory = directory.with_file(part_path, bytes);
    for command in ["inspect library", "export library other.safetensors"] {
        assert!(directory.run_command(command).unwrap_err().contains(part_path));
    }
    assert_eq!(fs::read_dir(&directory.0).unwrap().count(), 5);
    Ok(())
}

#[test]
fn export_and_inspect_output_reproduce_a_prediction() -> embersync::Result<()> {
    let directory =
        TestDirectory::new().with_file("ratings.csv", generate_ratings(2000, 2.0)).with_file("input.csv", "7,9\n");
    directory.expect_train_report("ratings.csv --model mf --dim 2 --checkpoint saved");
    let stderr = directory.build_command("export saved model").output().unwrap().stderr;
    assert!(String::from_utf8(stderr).unwrap().contains("uses is best.bias, best.linear, best.factors;"));
    let job = Job::local()?;
    job.import(directory.0.path().join("model"))?;
    let ids =
        [(0u32, "7"), (1, "9")].map(|(field, cell)| xxh3_64_with_seed(cell.as_bytes(), xxh3_64(&field.to_le_bytes())));
    let (mut bias, mut linear, mut factors) = ([0.0], [0.0; 2], [0.0; 4]);
    job.open_table("best.bias")?.pull(&[0], &mut bias)?;
    job.open_table("best.linear")?.pull(&ids, &mut linear)?;
    job.open_table("best.factors")?.pull(&ids, &mut factors)?;
    let score = bias[0] + linear[0] + linear[1] + factors[0] * factors[2] + factors[1] * factors[3];
    let [offset, scale] =
        ["offset", "scale"].map(|name| directory.inspect_checkpoint("saved")["train"][name].as_f64().unwrap());
    let predicted: f64 = directory.run_command("predict --checkpoint saved input.csv").unwrap().trim().parse().unwrap();
    assert!((offset + scale * f64::from(score) - predicted).abs() < 1e-5 && linear[0] != 0.0);
    Ok(())
}

#[test]
#[ignore = "needs Python with safetensors and numpy, as EMBERSYNC_PYTHON or python3"]
fn python_opens_exports_and_checkpoint_files() {
    const SCRIPT: &str = "
import glob, json, safetensors, safetensors.numpy
tensors = safetensors.numpy.load_file('model.safetensors')
metadata = json.loads(safetensors.safe_open('model.safetensors', 'np').metadata()['embersync'])
files = [safetensors.numpy.load_file(name) for name in glob.glob('saved/*/*.safetensors')]
init = metadata['tables']['factors']['init']
print(tensors['factors.ids'].dtype, *tensors['factors.weights'].shape, *init, len(files))";
    let directory = create_directory();
    directory.expect_train_report("a.csv --model fm --dim 3 --epochs 1 --checkpoint saved");
    directory.run_command("export saved model.safetensors").unwrap();
    let mut python = std::process::Command::new(std::env::var_os("EMBERSYNC_PYTHON").unwrap_or("python3".into()));
    let output = python.current_dir(&directory.0).args(["-c", SCRIPT]).output().unwrap();
    let expected = format!("int64 {} 3 normal 4\n", directory.inspect_checkpoint("saved")["tables"][1]["rows"]);
    assert_eq!(String::from_utf8_lossy(&output.stdout), expected, "{}", String::from_utf8_lossy(&output.stderr));
}
