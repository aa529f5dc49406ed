"""The one gradient step, for the policy, the critic, SFT, DPO, reward models and loops of your own."""
