//! `defmt-log IMAGE LOG` prints the messages that an image logged, one per line.
//!
//! It is a separate program because `defmt-decoder` enables a feature of `serde_json` that changes number parsing in
//! every crate of the build.

use std::error::Error;
use std::{env, fs};

use defmt_decoder::{DecodeError, Table};

fn main() -> Result<(), Box<dyn Error>> {
    let paths = Vec::from_iter(env::args_os().skip(1));
    let [image, log] = paths.as_slice() else { return Err("usage: defmt-log IMAGE LOG".into()) };
    let table = Table::parse(&fs::read(image)?)?.ok_or("the image has no defmt table")?;
    let mut decoder = table.new_stream_decoder();
    decoder.received(&fs::read(log)?);
    loop {
        match decoder.decode() {
            Ok(frame) => println!("{}", frame.display_message()),
            Err(DecodeError::UnexpectedEof) => return Ok(()),
            Err(error) => return Err(error.into()),
        }
    }
}
