//! Cargo's build script: the shared library's linker flags.

fn main() {
    println!("cargo::rerun-if-changed=scripts/link_flags.rs");
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libferrule.so.1");
    // Open MPI unloads its plugins at finalize, while other users and the fork handler remain.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");
}
