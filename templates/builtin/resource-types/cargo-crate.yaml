name: builtin/cargo-crate
description: A Rust crate
markers: [Cargo.toml]
