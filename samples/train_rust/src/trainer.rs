//! A network with one hidden layer that learns sin(3x) with Adam.

const HIDDEN: usize = 32;
const BATCH: usize = 64;
/// Each hidden unit has an input weight, a bias and an output weight.
const SIZE: usize = 3 * HIDDEN;

pub struct Trainer {
    pub weights: [f32; SIZE],
    pub mean: [f32; SIZE],
    pub variance: [f32; SIZE],
    pub generator: [u64; 1],
}

impl Trainer {
    pub fn new() -> Self {
        let zeros = [0.0; SIZE];
        let mut this = Self { weights: zeros, mean: zeros, variance: zeros, generator: [1] };
        this.weights = std::array::from_fn(|_| this.draw());
        this
    }

    /// Makes update number `step`, and returns the batch's loss.
    pub fn update(&mut self, step: i64) -> f32 {
        let (loss, gradient) = self.backward();
        let mean_scale = 1.0 / (1.0 - 0.9f32.powf(step as f32));
        let variance_scale = 1.0 / (1.0 - 0.999f32.powf(step as f32));
        for (i, slope) in gradient.into_iter().enumerate() {
            self.mean[i] = 0.9 * self.mean[i] + 0.1 * slope;
            self.variance[i] = 0.999 * self.variance[i] + 0.001 * slope * slope;
            let spread = (self.variance[i] * variance_scale).sqrt() + 1e-8;
            self.weights[i] -= 0.003 * self.mean[i] * mean_scale / spread;
        }
        loss
    }

    /// FNV-1a of the weights, to compare runs by.
    pub fn fingerprint(&self) -> u64 {
        let bytes = self.weights.iter().flat_map(|weight| weight.to_le_bytes());
        bytes.fold(14695981039346656037, |hash, byte| {
            (hash ^ u64::from(byte)).wrapping_mul(1099511628211)
        })
    }

    fn backward(&mut self) -> (f32, [f32; SIZE]) {
        let mut loss = 0.0;
        let mut gradient = [0.0; SIZE];
        for _ in 0..BATCH {
            let x = self.draw();
            let unit = |i: usize| &self.weights[3 * i..3 * i + 3];
            let hidden: [f32; HIDDEN] =
                std::array::from_fn(|i| (unit(i)[0] * x + unit(i)[1]).tanh());
            let miss = (0..HIDDEN).map(|i| unit(i)[2] * hidden[i]).sum::<f32>() - (3.0 * x).sin();
            loss += miss * miss / BATCH as f32;
            let scale = 2.0 * miss / BATCH as f32;
            for (i, slopes) in gradient.chunks_mut(3).enumerate() {
                let slope = scale * unit(i)[2] * (1.0 - hidden[i] * hidden[i]);
                slopes[0] += slope * x;
                slopes[1] += slope;
                slopes[2] += scale * hidden[i];
            }
        }
        (loss, gradient)
    }

    /// From -1 to 1, by a linear congruential generator.
    fn draw(&mut self) -> f32 {
        let [state] = &mut self.generator;
        *state = state.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        (*state >> 40) as f32 / (1 << 23) as f32 - 1.0
    }
}
