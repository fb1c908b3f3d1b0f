//! Lines of Debezium's JSON, as far as the Arrow batches that are sent.

#![no_main]

libfuzzer_sys::fuzz_target!(|text: &str| {
    let _ = lakerun_decoders::events::debezium_batches(text);
});
