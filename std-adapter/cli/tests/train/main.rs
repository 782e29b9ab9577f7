//! End-to-end tests of `embersync train` and the checkpoint commands, which run the binary as a subprocess.

mod cache;
mod checkpoints;
mod continuation;
#[cfg(target_os = "linux")]
mod crashes;
mod deep;
mod errors;
mod export;
mod features;
mod formats;
mod lifecycle;
mod predict;
mod real_data;
mod recommend;
mod runs;
mod sources;

use std::fs;
use std::process::{Command, Output};

use serde_json::Value;
use tempfile::TempDir;
use xxhash_rust::xxh3::xxh3_64_with_seed;

/// A temporary working directory for the command.
struct TestDirectory(TempDir);

impl TestDirectory {
    fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    fn with_file(self, name: &str, content: impl AsRef<[u8]>) -> Self {
        fs::write(self.0.path().join(name), content).unwrap();
        self
    }

    fn run_train(&self, arguments: &str) -> Output {
        self.build_command(&format!("train {arguments}")).output().unwrap()
    }

    fn build_command(&self, arguments: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_embersync"));
        command.current_dir(&self.0).args(arguments.split_whitespace());
        command
    }

    /// Runs the command with `arguments`. Returns its standard output on success, and its standard error on failure.
    fn run_command(&self, arguments: &str) -> Result<String, String> {
        let output = self.build_command(arguments).output().unwrap();
        let to_string = |bytes| String::from_utf8(bytes).unwrap();
        if output.status.success() { Ok(to_string(output.stdout)) } else { Err(to_string(output.stderr)) }
    }

    #[track_caller]
    fn inspect_checkpoint(&self, checkpoint: &str) -> Value {
        self.run_command(&format!("inspect {checkpoint} --json")).unwrap().parse().unwrap()
    }

    #[track_caller]
    fn expect_train_report(&self, arguments: &str) -> Value {
        let output = self.run_train(&format!("{arguments} --json"));
        assert!(output.status.success(), "{arguments}: {}", String::from_utf8_lossy(&output.stderr));
        serde_json::from_slice(&output.stdout).unwrap()
    }

    #[track_caller]
    fn expect_train_error(&self, arguments: &str) -> String {
        let output = self.run_train(arguments);
        let message = String::from_utf8(output.stderr).unwrap();
        assert!(matches!(output.status.code(), Some(1 | 2)) && output.stdout.is_empty(), "{arguments}: {message}");
        message
    }
}

#[track_caller]
fn get_test_score(report: &Value, name: &str) -> f64 {
    report["test"][name].as_f64().unwrap()
}

/// Hashes `stream_name` and `index` to a number that is uniform in `0..1`. The score thresholds in the tests depend on
/// the stream names.
fn hash_to_uniform(stream_name: &str, index: u64) -> f64 {
    (xxh3_64_with_seed(stream_name.as_bytes(), index.wrapping_mul(0x9e37_79b9_7f4a_7c15)) >> 11) as f64 / 2f64.powi(53)
}

/// Generates rows of `click,user,ad,serial`. User and ad have linear and pairwise effects; `serial` is unique.
fn generate_clicks(rows: std::ops::Range<u64>) -> Vec<String> {
    let generate_row = |row| {
        let (user, ad) = ((hash_to_uniform("user", row) * 40.0) as u64, (hash_to_uniform("ad", row) * 10.0) as u64);
        let interaction = if (user + ad) % 2 == 0 { 1.0 } else { -1.0 };
        let log_odds = 3.0 * (hash_to_uniform("keen", user) - hash_to_uniform("dull", ad)) + interaction;
        format!("{},u{user},a{ad},{row}", u8::from(hash_to_uniform("click", row) < 1.0 / (1.0 + (-log_odds).exp())))
    };
    rows.map(generate_row).collect()
}

/// Generates rows of `user,item,rating` with a mean near `3 * scale`. The best RMSE is `0.73 * scale` with biases only,
/// and `0.29 * scale` with factors.
fn generate_ratings(row_count: u64, scale: f64) -> String {
    let generate_row = |row| {
        let (user, item) =
            ((hash_to_uniform("user", row) * 100.0) as u64, (hash_to_uniform("item", row) * 60.0) as u64);
        let interaction = 8.0 * (hash_to_uniform("taste", user) - 0.5) * (hash_to_uniform("genre", item) - 0.5);
        format!(
            "{user},{item},{:.2}\n",
            scale * (2.0 + hash_to_uniform("quality", item) + interaction + hash_to_uniform("mood", row))
        )
    };
    (0..row_count).map(generate_row).collect()
}
