fn main() {
    // Lets a UCX that is loaded after `main` has started, as Open MPI 4's is, find the transport.
    println!("cargo::rustc-link-arg=-Wl,--export-dynamic-symbol=uct_query_components");
}
