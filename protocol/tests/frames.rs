//! The frame decoder gives back what was encoded, and an error for anything else.

use proptest::{prelude::*, test_runner::RngSeed};
use whimbrel_protocol::{
    Blob, Error, frame,
    message::{DataRequest, FromClient, FromWorker, Hello},
};

fn framed(message: &[u8], payload_bytes: u64, payload: &[u8]) -> Vec<u8> {
    [&(message.len() as u32).to_le_bytes()[..], &payload_bytes.to_le_bytes(), message, payload].concat()
}

fn blob_in(bytes: &[u8]) -> Result<Blob, Error> {
    frame::read_blocking(&mut &bytes[..])
}

#[test]
fn a_large_payload_travels_beside_its_message() {
    let (blob, mut head_and_message) = (Blob::from(vec![7; 1 << 20]), Vec::new());
    let payloads = frame::encode_parts(&blob, &mut head_and_message).unwrap();
    assert!(head_and_message.len() < 32);
    assert_eq!(payloads[0].as_ptr(), blob.as_ptr());
}

#[test]
fn a_frame_that_lies_about_its_sizes_is_refused() {
    assert!(matches!(blob_in(&framed(&[3], u64::MAX, &[])), Err(Error::Oversized { .. })));
    assert!(matches!(blob_in(&framed(&[3], 2, &[1, 2])), Err(Error::Malformed(_))));
    assert!(matches!(blob_in(&framed(&[3], 4, &[1, 2, 3, 4])), Err(Error::Malformed(_))));
    assert!(matches!(blob_in(&framed(&[3], 3, &[1, 2])), Err(Error::Closed)));
    assert_eq!(*blob_in(&framed(&[3], 3, &[1, 2, 3])).unwrap(), [1, 2, 3]);
}

#[test]
fn deep_nesting_in_an_unknown_field_overflows_no_stack() {
    let message = [&b"\x81\xa6Client\x81\xa1x"[..], &vec![0x91; 1 << 20], &[0]].concat();
    let decoded = frame::read_blocking::<Hello>(&mut &framed(&message, 0, &[])[..]);
    assert!(matches!(decoded, Err(Error::Malformed(_))));
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn blobs_of_any_sizes_come_back(sizes in prop::collection::vec(prop_oneof![0..64_usize, 16_000..17_000_usize], 0..6)) {
        let blobs: Vec<Blob> = sizes.iter().map(|&size| vec![size as u8; size].into()).collect();
        let mut bytes = Vec::new();
        frame::encode(&blobs, &mut bytes).unwrap();
        prop_assert_eq!(frame::read_blocking::<Vec<Blob>>(&mut &bytes[..]).unwrap(), blobs);
        prop_assert!(frame::read_blocking::<Vec<Blob>>(&mut &bytes[..bytes.len() - 1]).is_err());
    }

    #[test]
    fn a_message_with_an_unknown_name_is_malformed(rest in prop::collection::vec(any::<u8>(), 0..64)) {
        let bytes = framed(&[&b"\x91\x81\xa3Zzz"[..], &rest].concat(), 0, &[]);
        prop_assert!(matches!(frame::read_blocking::<Vec<FromClient>>(&mut &bytes[..]), Err(Error::Malformed(_))));
        prop_assert!(matches!(frame::read_blocking::<Vec<FromWorker>>(&mut &bytes[..]), Err(Error::Malformed(_))));
        prop_assert!(matches!(frame::read_blocking::<DataRequest>(&mut &bytes[..]), Err(Error::Malformed(_))));
    }
}
