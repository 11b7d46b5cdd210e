//! Medians of paired ratios.

use serde::Serialize;

/// The middle of some figures, and the range that holds the middle half.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Spread {
    pub median: f64,
    pub q1: f64,
    pub q3: f64,
}

impl Spread {
    /// There must be at least one figure.
    pub fn of(figures: impl IntoIterator<Item = f64>) -> Self {
        let mut sorted: Vec<f64> = figures.into_iter().collect();
        sorted.sort_by(f64::total_cmp);
        let quantile = |fraction: f64| {
            let at = fraction * (sorted.len() - 1) as f64;
            let (below, above) = (sorted[at.floor() as usize], sorted[at.ceil() as usize]);
            below + (above - below) * at.fract()
        };
        Self {
            median: quantile(0.5),
            q1: quantile(0.25),
            q3: quantile(0.75),
        }
    }

    /// How many times faster `ours` is, from times that were taken side by side.
    pub fn of_speedups(ours: &[f64], theirs: &[f64]) -> Self {
        Self::of(theirs.iter().zip(ours).map(|(theirs, ours)| theirs / ours))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quantiles_are_interpolated() {
        let figures = |spread: Spread| [spread.q1, spread.median, spread.q3];
        assert_eq!(figures(Spread::of([7.0])), [7.0; 3]);
        assert_eq!(figures(Spread::of([4.0, 1.0, 3.0, 2.0])), [1.75, 2.5, 3.25]);
        assert_eq!(
            figures(Spread::of([900.0, 1.0, 3.0, 2.0, 4.0])),
            [2.0, 3.0, 4.0]
        );
    }

    #[test]
    fn pairing_cancels_a_change_in_the_machine() {
        // The machine slows tenfold in the middle of the third round. The medians differ by 20.
        let ours = [1.0, 1.0, 1.0, 10.0, 10.0];
        let theirs = [2.0, 2.0, 20.0, 20.0, 20.0];
        assert_eq!(Spread::of_speedups(&ours, &theirs).median, 2.0);
    }
}
