//! An image that runs in QEMU.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use crate::process::{TestEnvironment, wait_until};
use crate::{get_artifact_path, run_for_output_lines};

/// The name of the UART's socket, in the test's directory.
pub(crate) const UART: &str = "uart";

/// A QEMU process, which is killed on drop.
pub(crate) struct Emulator {
    qemu: Child,
    image: PathBuf,
    log: PathBuf,
}

pub(crate) fn get_image_path(name: &str) -> PathBuf {
    get_artifact_path("thumbv7em-none-eabihf/release").join(name)
}

impl Emulator {
    /// Starts the image `name` with its UART at [`UART`].
    pub(crate) fn start(environment: &TestEnvironment, name: &str) -> Self {
        let emulator = Self::start_with_serial(environment, name, &format!("unix:{UART},server=on,wait=off"));
        // A socket's file exists before it listens. Once the monitor has written a byte, all sockets listen.
        let mut monitor =
            wait_until(|| "QEMU".into(), || UnixStream::connect(environment.directory.path().join("monitor")).ok());
        monitor.read_exact(&mut [0]).unwrap();
        emulator
    }

    /// Starts the image `name` with its UART on a pseudoterminal, and also returns that device's path.
    pub(crate) fn start_on_terminal(environment: &TestEnvironment, name: &str) -> (Self, String) {
        let emulator = Self::start_with_serial(environment, name, "pty");
        let find_device = || {
            let output = String::from_utf8_lossy_owned(fs::read(&emulator.log).unwrap());
            Some(output.split_once("redirected to ")?.1.split_once(' ')?.0.to_owned())
        };
        let device = wait_until(|| "QEMU's terminal".into(), find_device);
        (emulator, device)
    }

    fn start_with_serial(environment: &TestEnvironment, name: &str, serial: &str) -> Self {
        let (image, log) = (get_image_path(name), environment.directory.path().join("log"));
        let mut command = Command::new("qemu-system-arm");
        command.args(["-machine", "mps2-an386", "-display", "none", "-nic", "none", "-serial", serial]);
        command.args(["-semihosting-config", "enable=on,target=native", "-monitor", "unix:monitor,server=on,wait=off"]);
        command.arg("-kernel").arg(&image).current_dir(&environment.directory);
        command.stdin(Stdio::null()).stdout(File::create(&log).unwrap()).stderr(Stdio::null());
        Self { qemu: command.spawn().expect("qemu-system-arm must be installed"), image, log }
    }

    /// Resets the emulator in `directory`. The returned connection must stay open until the reset has happened.
    pub(crate) fn reset(directory: &Path) -> UnixStream {
        let mut monitor = UnixStream::connect(directory.join("monitor")).unwrap();
        monitor.write_all(b"system_reset\n").unwrap();
        monitor
    }

    pub(crate) fn read_log(&self) -> Log {
        Log(run_for_output_lines(Command::new(get_artifact_path("debug/defmt-log")).args([&self.image, &self.log])))
    }

    /// Waits until the image exits, asserts that its exit code is `code`, and returns its log.
    #[track_caller]
    pub(crate) fn wait_for_exit_code(&mut self, code: i32) -> Log {
        let status = wait_until(|| format!("{:?} to exit", self.image), || self.qemu.try_wait().unwrap());
        let log = self.read_log();
        assert_eq!(status.code(), Some(code), "{log:#?}");
        log
    }

    /// Waits until the image exits with code 0. The timeout restarts whenever the log grows.
    #[track_caller]
    pub(crate) fn expect_success(&mut self) -> Log {
        let mut log_len = 0;
        while self.qemu.try_wait().unwrap().is_none() {
            let mut poll_log = || {
                let len = self.log.metadata().unwrap().len();
                (len > log_len || self.qemu.try_wait().unwrap().is_some()).then_some(len)
            };
            log_len = wait_until(|| "the next line of the log".into(), &mut poll_log);
        }
        self.wait_for_exit_code(0)
    }
}

impl Drop for Emulator {
    fn drop(&mut self) {
        let _ = self.qemu.kill();
        let _ = self.qemu.wait();
    }
}

#[derive(Debug)]
pub(crate) struct Log(pub(crate) Vec<String>);

impl Log {
    /// Returns the remainder of the first line that starts with `prefix`.
    #[track_caller]
    pub(crate) fn find_suffix(&self, prefix: &str) -> &str {
        self.0.iter().find_map(|line| line.strip_prefix(prefix)).unwrap_or_else(|| panic!("no {prefix:?} in {self:#?}"))
    }

    /// Returns the number that follows `prefix`.
    #[track_caller]
    pub(crate) fn find_number(&self, prefix: &str) -> usize {
        self.find_suffix(prefix).split(' ').next().unwrap().parse().unwrap()
    }
}
