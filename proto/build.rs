//! Compiles the `.proto` files with protox, so that no system `protoc` is needed.

const FILES: [&str; 11] = [
    "job", "client", "node", "streams", "exec", "files", "trust", "shepherd", "pmix", "stored",
    "backup",
];

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=mpictl");
    let descriptors = protox::compile(FILES.map(|name| format!("mpictl/v1/{name}.proto")), ["."])?;
    let out = std::path::PathBuf::from(std::env::var("OUT_DIR")?);
    std::fs::write(
        out.join("descriptors.bin"),
        protox::prost::Message::encode_to_vec(&descriptors),
    )?;
    tonic_prost_build::configure()
        .bytes(".")
        .build_transport(false)
        .codec_path("crate::codec::Codec")
        .skip_debug(
            ["EnrolRequest", "CreateTokenResponse", "LinkResponse", "Variable", "BackupHeader"]
                .map(|name| format!(".mpictl.v1.{name}")),
        )
        .compile_fds(descriptors)?;
    Ok(())
}
