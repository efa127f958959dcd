//! Links libstepkeep from STEPKEEP_LIB_DIR, or else from the system's folders.

fn main() {
    println!("cargo:rerun-if-env-changed=STEPKEEP_LIB_DIR");
    if let Ok(folder) = std::env::var("STEPKEEP_LIB_DIR") {
        println!("cargo:rustc-link-search=native={folder}");
        println!("cargo:rustc-link-arg=-Wl,-rpath,{folder}");
    }
    println!("cargo:rustc-link-lib=dylib=stepkeep");
}
