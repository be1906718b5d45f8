fn main() {
    // Threads keep their last error, whose destructor must outlive a `dlclose`.
    println!("cargo::rustc-link-arg-cdylib=-Wl,-soname,libplancast.so.0,-z,nodelete");
    println!("cargo::rerun-if-changed=build.rs");
}
