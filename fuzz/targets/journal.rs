#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| drop(whimbrel_tests::hostile::journal(bytes)));
