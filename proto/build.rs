//! Compiles the `.proto` files with protox, so that no `protoc` is needed.

use std::path::PathBuf;

use prost::Message;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo:rerun-if-changed=lakerun");
    let names = ["runs", "tables", "maintenance", "pipes"];
    let files = protox::compile(names.map(|name| format!("lakerun/v1/{name}.proto")), ["."])?;
    std::fs::write(PathBuf::from(std::env::var("OUT_DIR")?).join("descriptors.bin"), files.encode_to_vec())?;
    let mut config = tonic_prost_build::Config::new();
    config.enable_type_names().btree_map(["."]);
    Ok(tonic_prost_build::configure().compile_fds_with_config(files, config)?)
}
