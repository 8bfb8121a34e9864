//! The frame decoder against any input, and paths against any bytes.

use isoexec_protocol::{
    BytePath, ChannelError, Decoder, FileRequest, Frame, MAX_FRAME_BYTES, Reply, Request, encode,
};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

fn bytes(most: usize) -> impl Strategy<Value = Vec<u8>> {
    prop::collection::vec(prop_oneof![0..8_u8, any::<u8>()], 0..most)
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(13), failure_persistence: None, ..ProptestConfig::with_cases(2000) })]

    #[test]
    fn messages_arrive_whole_however_the_stream_is_cut(names in prop::collection::vec(bytes(40), 0..5), piece in 1..30_usize) {
        let sent: Vec<_> = names.into_iter().map(|name| Request::File(FileRequest::Remove(vec![BytePath::from_bytes(name)]))).collect();
        let stream: Vec<_> = sent.iter().flat_map(|request| encode(request).unwrap()).collect();
        let (mut decoder, mut received) = (Decoder::default(), Vec::new());
        for piece in stream.chunks(piece) {
            decoder.extend(piece);
            received.extend(std::iter::from_fn(|| decoder.take::<Request>().unwrap()));
        }
        prop_assert_eq!(received, sent.into_iter().map(Frame::Message).collect::<Vec<_>>());
    }

    #[test]
    fn a_whole_frame_of_noise_is_a_message_or_malformed(payload in bytes(60)) {
        let mut decoder = Decoder::default();
        decoder.extend(&u32::try_from(payload.len()).unwrap().to_le_bytes());
        decoder.extend(&payload);
        prop_assert!(matches!(decoder.take::<Reply>(), Ok(Some(Frame::Message(_))) | Err(ChannelError::Malformed(_))));
        prop_assert!(matches!(decoder.take::<Reply>(), Ok(None)));
    }

    #[test]
    fn any_name_survives_json(name in bytes(12), text in ".{0,4}") {
        let path = BytePath::from_bytes([name, text.into_bytes(), b"\xed\xb2\x80".to_vec()].concat());
        let read: BytePath = serde_json::from_str(&serde_json::to_string(&path).unwrap()).unwrap();
        prop_assert_eq!(read.as_bytes(), path.as_bytes());
    }
}

#[test]
fn an_oversized_frame_is_refused_by_its_header_alone() {
    let mut decoder = Decoder::default();
    decoder.extend(&u32::try_from(MAX_FRAME_BYTES + 1).unwrap().to_le_bytes());
    assert!(matches!(decoder.take::<Request>(), Err(ChannelError::TooLarge(_))));
}
