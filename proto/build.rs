//! Compiles the `.proto` files with protox, so that no system `protoc` is needed.

const FILES: [&str; 9] =
    ["job", "client", "node", "streams", "files", "trust", "shepherd", "pmix", "stored"];

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=mpictl");
    let descriptors = protox::compile(FILES.map(|name| format!("mpictl/v1/{name}.proto")), ["."])?;
    tonic_prost_build::configure()
        .bytes(".")
        .build_transport(false)
        .skip_debug(
            ["EnrolRequest", "CreateTokenResponse", "Variable"]
                .map(|name| format!(".mpictl.v1.{name}")),
        )
        .compile_fds(descriptors)?;
    Ok(())
}
