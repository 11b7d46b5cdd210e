#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    uct_xpshm::fuzzing::job_table(bytes);
});
