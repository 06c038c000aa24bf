//! Decides which of the servers that hold a model agree on what it is.

/// The signature or version that most servers have. A tie goes to the one in service, so that clients see
/// no change, and then to the first server.
pub fn elect<'a, T: PartialEq>(votes: &'a [T], in_service: Option<&T>) -> Option<&'a T> {
    let mut tally: Vec<(&T, usize)> = Vec::new();
    for vote in votes {
        match tally.iter_mut().find(|(known, _)| *known == vote) {
            Some((_, count)) => *count += 1,
            None => tally.push((vote, 1)),
        }
    }
    tally
        .into_iter()
        .rev()
        .max_by_key(|&(vote, count)| (count, Some(vote) == in_service))
        .map(|(winner, _)| winner)
}

#[cfg(test)]
mod tests {
    use tidegate_protos::inference::model_metadata_response::TensorMetadata;

    use super::*;
    use crate::upstream::Description;

    fn signature(inputs: &[&str]) -> impl Clone + std::fmt::Debug + PartialEq + use<> {
        let mut description = Description::default();
        description.metadata.inputs = inputs
            .iter()
            .map(|&name| TensorMetadata { name: name.into(), ..Default::default() })
            .collect();
        description.signature()
    }

    #[test]
    fn the_majority_wins_then_the_incumbent_then_the_first() {
        let (a, b) = (signature(&["x", "y"]), signature(&["z"]));
        let reordered = signature(&["y", "x"]);
        assert_eq!(elect(&[b.clone(), a.clone(), reordered], Some(&b)), Some(&a));
        assert_eq!(elect(&[a.clone(), b.clone()], Some(&b)), Some(&b));
        assert_eq!(elect(&[a.clone(), b], None), Some(&a));
    }
}
