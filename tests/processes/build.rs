//! Extracts the manual's Rust and shell examples for `tests/manual`: a page's second shell example becomes
//! the file `PAGE-2.sh`. The file `names` lists them all.

use std::path::{Path, PathBuf};
use std::{env, fs, io};

fn main() -> io::Result<()> {
    let output_directory = PathBuf::from(env::var_os("OUT_DIR").expect("Cargo sets it"));
    let (readme, docs) = (Path::new("../../README.md"), Path::new("../../docs"));
    // A packaged copy does not include the manual.
    if !docs.exists() {
        return Ok(());
    }
    println!("cargo::rerun-if-changed={}\ncargo::rerun-if-changed={}", readme.display(), docs.display());
    fs::remove_dir_all(&output_directory).and_then(|()| fs::create_dir(&output_directory))?;
    let mut pages = fs::read_dir(docs)?.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>()?;
    pages.push(readme.into());
    let mut names = String::new();
    for page in pages.iter().filter(|page| page.extension().is_some_and(|extension| extension == "md")) {
        let (text, stem) = (fs::read_to_string(page)?, page.file_stem().unwrap_or_default().display());
        for (fence, extension, [open, close]) in [("```rust\n", "rs", ["{\n", "}\n"]), ("```sh\n", "sh", ["", ""])] {
            for (number, rest) in (1..).zip(text.split(fence).skip(1)) {
                let (name, code) = (format!("{stem}-{number}.{extension}"), rest.split("```").next().unwrap_or(rest));
                fs::write(output_directory.join(&name), [open, code, close].concat())?;
                names += &(name + "\n");
            }
        }
    }
    fs::write(output_directory.join("names"), names)
}
