//! `embersync bridge`.

use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use embersync::{Result, error};

use super::{LinkFlags, print_line};

/// The timeout of a read or write on the serial port.
const IO_TIMEOUT: Duration = Duration::from_millis(50);

type StreamPair = (Box<dyn Read + Send>, Box<dyn Write + Send>);

#[derive(clap::Args)]
#[command(group(clap::ArgGroup::new("peer").required(true)))]
pub(crate) struct Bridge {
    /// The microcontroller's serial device, or a Unix socket that is connected to it.
    device: PathBuf,
    /// The server's address, if the microcontroller is a worker.
    #[arg(long, value_name = "HOST:PORT", group = "peer")]
    connect: Option<String>,
    /// The address to listen at for the worker, if the microcontroller is a server.
    #[arg(long, value_name = "HOST[:PORT]", group = "peer")]
    bind: Option<String>,
    /// The baud rate of a serial device, which is configured with 8 data bits, no parity and 1 stop bit.
    #[arg(long, value_name = "N", default_value_t = 115_200, value_parser = clap::value_parser!(u32).range(1..))]
    baud: u32,
    #[command(flatten)]
    links: LinkFlags,
}

impl Bridge {
    pub(crate) fn run(self) -> Result<()> {
        let (cluster, name) = (self.links.build_cluster()?, self.device.display().to_string());
        let (input, output) =
            open_device(&self.device, self.baud).map_err(|cause| error!(Io, "cannot open {name}: {cause}"))?;
        print_line(format_args!("waiting for the microcontroller at {name}"));
        let bridge = embersync::cluster::Bridge::open(&name, input, output, cluster)?;
        match self.connect {
            Some(server) => bridge.connect(&server),
            None => {
                bridge.listen(&self.bind.unwrap_or_default(), |address| print_line(format_args!("server at {address}")))
            }
        }
    }
}

fn open_device(device: &Path, baud: u32) -> io::Result<StreamPair> {
    #[cfg(unix)]
    if std::os::unix::fs::FileTypeExt::is_socket(&device.metadata()?.file_type()) {
        let socket = std::os::unix::net::UnixStream::connect(device)?;
        socket.set_read_timeout(Some(IO_TIMEOUT))?;
        socket.set_write_timeout(Some(IO_TIMEOUT))?;
        return Ok((Box::new(socket.try_clone()?), Box::new(socket)));
    }
    if device.is_file() || device.is_dir() {
        return Err(io::Error::other("it is neither a serial device nor a socket"));
    }
    let mut port = serial2::SerialPort::open(device, baud)?;
    port.set_read_timeout(IO_TIMEOUT)?;
    port.set_write_timeout(IO_TIMEOUT)?;
    // Buffered bytes belong to an earlier job, or were received at another baud rate.
    port.discard_buffers()?;
    Ok((Box::new(port.try_clone()?), Box::new(port)))
}
